import itertools

import pytest
import torch

import torchpipes as tp
from examples.crf_tagger import NO_TAG, PipeOpCrf, crf_loss, main, path_score, viterbi
from torchpipes import nn, po


def test_the_score_of_a_path():
    emissions = torch.tensor([[[0.1, 0.2, 0.7], [0.2, 0.3, 0.5]], [[0.35, 0.25, 0.4], [0.6, 0.25, 0.15]]])
    tags = torch.tensor([[1, 2], [1, 0]])
    graph = [po("nop"), nn("unsqueeze", dim=2)] >> nn("gather", dim=2) >> nn("squeeze", dim=2) >> nn("sum", dim=1)
    network = graph.to_module([(None, "length", 3), tp.Shape((None, "length"), torch.int64)])
    for score in (network, path_score):
        assert score(emissions, tags).tolist() == pytest.approx([0.70, 0.85])


def test_the_loss_and_the_decoding_equal_brute_force():
    generator, lengths = torch.Generator().manual_seed(0), [4, 1, 3, 2]
    crf = PipeOpCrf().to_module([(None, "length", 3), tp.Shape((None, "length"), torch.bool)])
    start, transitions = (weight.detach().normal_(generator=generator) for weight in crf.parameters())
    emissions, mask = torch.randn(4, 4, 3, generator=generator), torch.arange(4) < torch.tensor(lengths)[:, None]
    tags = torch.randint(3, (4, 4), generator=generator).masked_fill(~mask, NO_TAG)
    steps = crf(emissions, mask).detach()
    for row, length in enumerate(lengths):
        scores = {
            path: start[path[0]] + emissions[row, range(length), path].sum() + transitions[path[:-1], path[1:]].sum()
            for path in itertools.product(range(3), repeat=length)
        }
        expected = torch.stack(list(scores.values())).logsumexp(0) - scores[tuple(tags[row, :length].tolist())]
        torch.testing.assert_close(crf_loss(steps, tags)[row], expected)
        assert tuple(viterbi(steps[row])) == max(scores, key=scores.get)


def test_tags_do_not_depend_on_the_batch():
    learner, task = main()
    together = learner.predict(task, range(40)).response.tolist()
    learner.model.batch_size = 3
    assert learner.predict(task, range(40)).response.tolist() == together
    assert list(map(len, together)) == list(map(len, task.truth(range(40))))
