import pickle
import runpy

import numpy as np
import pytest
import torch

import torchpipes as tp
from tests.data.lazy.support import Counting, learner_of, task_of
from torchpipes import nn, po

RNG = np.random.default_rng(0)
ROWS = [RNG.normal(size=(length, 4)).astype(np.float32) for length in (5, 12, 6, 7, 9, 8)]
TASK = task_of(ROWS)


def across(*ops):
    return tp.chain_graphs([nn("transpose", dim0=1, dim1=2), *ops, nn("mean", dim=2)])


def conv(**values):
    return nn("conv1d", out_channels=3, kernel_size=3, **values)


def then_mean(op):
    return op >> nn("mean", dim=1)


class Ramp(torch.nn.Module):
    def forward(self, x):
        positions = torch.arange(x.shape[1], dtype=x.dtype)
        return -(positions[:, None] - positions).abs()


BODIES = {
    "lstm": lambda: then_mean(nn("lstm", hidden_size=3)),
    "lstm, last": lambda: nn("lstm", hidden_size=3, return_sequences=False),
    "bilstm": lambda: then_mean(nn("lstm", hidden_size=3, bidirectional=True, num_layers=2)),
    "bigru, last": lambda: nn("gru", hidden_size=3, bidirectional=True, return_sequences=False),
    "attention": lambda: then_mean(nn("multihead_attention", num_heads=2)),
    "cross": lambda: (
        [nn("mean", dim=1, keepdim=True), po("nop")]
        >> nn("multihead_attention", mode="cross", num_heads=2)
        >> nn("flatten")
    ),
    "encoders": lambda: then_mean(nn("block", nn("transformer_encoder_layer", nhead=2, dim_feedforward=4), n_blocks=2)),
    "causal": lambda: then_mean(nn("transformer_encoder_layer", nhead=2, dim_feedforward=4, is_causal=True)),
    "own mask": lambda: then_mean(
        [po("nop"), nn("module", Ramp, shapes_out=lambda shapes_in: [(shapes_in[0][1],) * 2])]
        >> nn("transformer_encoder_layer", src_mask=True, nhead=2, dim_feedforward=4)
    ),
    "ft": lambda: then_mean(nn("ft_transformer_block", attention_n_heads=2, ffn_d_hidden=4)),
    "max": lambda: nn("max", dim=1),
    "sum": lambda: nn("sum", dim=-2),
    "softmax": lambda: nn("softmax", dim=1) >> nn("max", dim=1),
    "log_softmax": lambda: then_mean(nn("log_softmax", dim=1) >> nn("linear", out_features=2)),
    "convolutions": lambda: across(conv(padding="same"), nn("batch_norm1d"), conv(stride=2)),
    "max_pool": lambda: across(conv(), nn("max_pool1d", kernel_size=2, ceil_mode=True), conv(padding=1)),
    "down and up": lambda: across(
        nn("avg_pool1d", kernel_size=3, stride=2, padding=1),
        nn("conv_transpose1d", out_channels=2, kernel_size=3, stride=2),
    ),
    "adaptive": lambda: across(nn("adaptive_avg_pool1d", output_size=1)),
}


def network_and_inputs(body):
    [descriptor] = (po("torch_ingress_ltnsr") >> nn("linear", out_features=4) >> body).train(TASK)
    padded = torch.nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, ROWS)), batch_first=True)
    return tp.model_descriptor_to_module(descriptor).double(), padded.double(), torch.tensor(list(map(len, ROWS)))


@pytest.mark.parametrize("name", BODIES)
def test_a_padded_batch_has_the_values_and_gradients_of_its_rows_alone(name):
    network, padded, lengths = network_and_inputs(BODIES[name]())
    plain = (nn("linear", out_features=4) >> BODIES[name]()).to_module([(None, None, 4)]).double().eval()
    plain.load_state_dict(network.eval().state_dict())
    output = network(padded, lengths)
    expected = torch.cat([plain(torch.from_numpy(row)[None].double()) for row in ROWS])
    torch.testing.assert_close(output, expected)
    gradients = [
        torch.autograd.grad(y.sin().sum(), list(net.parameters())) for y, net in ((output, network), (expected, plain))
    ]
    torch.testing.assert_close(*gradients)
    with torch.no_grad():
        torch.testing.assert_close(pickle.loads(pickle.dumps(network))(padded, lengths), expected)


@pytest.mark.parametrize("name", ["bigru, last", "convolutions", "max_pool", "causal"])
def test_a_network_for_sequences_can_be_written_as_source(name, tmp_path):
    network, padded, lengths = network_and_inputs(BODIES[name]())
    (tmp_path / "written.py").write_text(text := tp.to_source(network), encoding="utf-8")
    written = runpy.run_path(str(tmp_path / "written.py"))["Network"]().double().eval()
    written.load_state_dict(network.state_dict())
    torch.testing.assert_close(written(padded, lengths), network.eval()(padded, lengths))
    assert "import torchpipes" not in text and "from torchpipes" not in text


def test_the_maximum_and_the_sum_of_whole_numbers():
    [descriptor] = (po("torch_ingress_ltnsr") >> [nn("max", dim=1), nn("sum", dim=1)] >> nn("stack", dim=1)).train(
        task_of([[-3], [1, 2]])
    )
    found = tp.model_descriptor_to_module(descriptor)(torch.tensor([[-3, 9], [1, 2]]), torch.tensor([1, 2]))
    assert found.tolist() == [[-3, -3], [2, 3]]


def test_batch_norm_takes_no_statistics_from_padding():
    network, padded, lengths = network_and_inputs(across(nn("batch_norm1d", momentum=1.0)))
    network(padded, lengths)
    real = network.linear(torch.from_numpy(np.concatenate(ROWS)).double())
    torch.testing.assert_close(network.batch_norm1d.running_var, real.var(0))


def test_a_prediction_does_not_depend_on_its_batch():
    task = task_of([RNG.integers(5, size=length).tolist() for length in RNG.integers(1, 9, size=30)])
    body = nn("embedding", num_embeddings=5, embedding_dim=4) >> BODIES["bigru, last"]()
    learner = learner_of(body=body, validate=0.3, batch_size_predict=3, measures_valid="classif.acc").train(task)
    alone = np.concatenate([learner.predict(task, [row]).prob for row in range(30)])
    np.testing.assert_allclose(learner.predict(task).prob, alone, rtol=1e-5)
    assert "(None, 'length')" in str(learner.graph.summary(task=task))


def test_prediction_takes_no_more_sequences_at_once_than_training():
    assert learner_of(body=nn("mean", dim=1), epochs=0).train(TASK).model.batch_size == 8


def test_a_dataset_holds_sequences_if_its_shape_says_so():
    column = tp.as_lazy_tensor(Counting(ROWS), shape=(None, None, 4))
    assert po("torch_ingress_ltnsr").train(task_of(column))[0].pointer_shape == (None, "length", 4)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            lambda: nn("lstm", hidden_size=3, bidirectional=True) >> nn("select", dim=1, index=-1),
            "^select reads the padding",
        ),
        (lambda: nn("fn", lambda x: x.mean(1)), "^fn reads the padding"),
        (lambda: across(nn("group_norm", num_groups=1)), "^group_norm reads the padding"),
        (lambda: across(conv(padding=1, padding_mode="reflect")), "conv1d: With padding_mode='reflect'"),
        (lambda: across(nn("avg_pool1d", kernel_size=2, ceil_mode=True)), "With ceil_mode"),
        (lambda: across(nn("adaptive_avg_pool1d", output_size=2)), "output_size other than 1"),
        (lambda: across(nn("conv1d", out_channels=2, kernel_size=6)), "length 5 is too short"),
    ],
)
def test_a_network_that_would_read_padding_is_refused(body, message):
    with pytest.raises(tp.Error, match=message):
        learner_of(body=body()).train(TASK)


def test_an_empty_sequence_is_named():
    with pytest.raises(tp.DataError, match="row 102 of 'x' is empty"):
        learner_of(body=nn("mean", dim=1, keepdim=True)).train(task_of([[1.0], [1.0, 2.0], [], [3.0]]))


def test_reading_the_padding_is_caught_where_few_rows_are_short():
    sequences = [[[1.0], [2.0], [3.0]]] * 200
    sequences[101] = [[1.0]]
    with pytest.raises(tp.GraphError, match="select reads the padding"):
        learner_of(body=nn("select", dim=1, index=-1)).train(task_of(sequences))
