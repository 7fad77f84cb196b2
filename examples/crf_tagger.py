"""A BiLSTM-CRF tagger on sentences of different lengths: an op, a loss and a kind of task of our own."""

import numpy as np
import pandas as pd
import torch

import torchpipes as tp
from torchpipes import nn, po

N_WORDS, N_TAGS = 12, 3
OUTSIDE, BEGIN, INSIDE = range(N_TAGS)
NO_TAG = -1


class Crf(torch.nn.Module):
    """From each tag's score `(batch, length, tags)` to that of each step `(batch, length, earlier tag, tag)`.

    The first word has no earlier tag, so that axis repeats there. The steps of the padding are all 0.
    """

    def __init__(self, shapes_in):
        super().__init__()
        n_tags = shapes_in["emissions"][-1]
        self.start = torch.nn.Parameter(0.1 * torch.randn(n_tags))
        self.transitions = torch.nn.Parameter(0.1 * torch.randn(n_tags, n_tags))

    def forward(self, emissions, mask):
        is_first = torch.arange(emissions.size(1), device=emissions.device)[:, None, None] == 0
        steps = emissions.unsqueeze(2) + torch.where(is_first, self.start, self.transitions)
        return steps * mask[:, :, None, None]


def crf_shapes(shapes_in):
    tp.assert_ndim(shapes_in["emissions"], 3)
    return [(*shapes_in["emissions"], shapes_in["emissions"][-1])]


PipeOpCrf = tp.pipeop_torch("nn_crf", Crf, shapes_out=crf_shapes)


def path_score(scores, tags):
    """The sum over each row of the scores `(batch, length, tags)` that its tags pick."""
    return scores.gather(2, tags.unsqueeze(2)).squeeze(2).sum(1)


def crf_loss(steps, tags):
    """Each row's negative log-likelihood, by the forward algorithm."""
    tags = tags[:, : steps.size(1)]  # the target is as long as the longest row of the task, the output of the batch
    is_word, tags = tags != NO_TAG, tags.clamp(min=0)
    totals = steps[:, 0, 0]
    for position in range(1, steps.size(1)):
        extended = (totals.unsqueeze(2) + steps[:, position]).logsumexp(1)
        totals = torch.where(is_word[:, position, None], extended, totals)
    from_true_tag = steps.take_along_dim(tags.roll(1, 1)[:, :, None, None], 2).squeeze(2)
    return totals.logsumexp(1) - path_score(from_true_tag, tags)


def viterbi(steps):
    """The best tags for one row's steps."""
    first, *others = steps[steps.flatten(1).any(1)].numpy()
    best, pointers = first[0], []
    for step in others:
        candidates = best[:, None] + step
        best = candidates.max(0)
        pointers.append(candidates.argmax(0))
    tags = [int(best.argmax())]
    for earlier in reversed(pointers):
        tags.append(int(earlier[tags[-1]]))
    return tags[::-1]


def tag_accuracy(truth, response):
    return float(np.mean(np.concatenate(list(truth)) == np.concatenate(list(response))))


class TaskTagging(tp.Task):
    """The target has a list of tags for each row."""

    task_type = "tagging"
    default_loss = crf_loss
    default_measure = tp.as_measure(tag_accuracy, minimize=False)
    output_dim, output_shape = N_TAGS, (None, None, N_TAGS, N_TAGS)

    def encode_target(self):
        rows = [torch.tensor(tags) for tags in self.truth()]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=NO_TAG)

    def prediction(self, output):
        return tp.Prediction(self, [viterbi(steps) for steps in output])


def sentence(random):
    """Words 0 to 3 are ordinary, and 4 to 11 make up names. But such a word just before a 0 is no part of one."""
    words = random.integers(N_WORDS, size=random.integers(2, 12)).tolist()
    tags = []
    for word, following in zip(words, [*words[1:], None], strict=True):
        is_name = word >= 4 and following != 0
        tags.append(OUTSIDE if not is_name else INSIDE if tags and tags[-1] != OUTSIDE else BEGIN)
    return words, tags


def main():
    random = np.random.default_rng(0)
    frame = pd.DataFrame([sentence(random) for _ in range(500)], columns=["words", "tags"])
    task = TaskTagging(frame.assign(words=tp.as_lazy_tensor(frame["words"])), target="tags")
    learner = tp.as_learner(
        po("torch_ingress_ltnsr")
        >> nn("embedding", num_embeddings=N_WORDS, embedding_dim=8)
        >> nn("lstm", hidden_size=16, bidirectional=True)
        >> nn("linear", out_features=N_TAGS)
        >> [po("nop"), nn("sequence_mask")]
        >> PipeOpCrf()
        >> po("torch_optimizer", "adam", lr=0.03)
        >> po("torch_model", epochs=5, batch_size=32, seed=1, validate=0.2, measures_valid=task.default_measure)
    )
    split = tp.partition(task, ratio=0.8, seed=1)
    prediction = learner.train(task, split.train).predict(task, split.test)
    print(prediction)
    print(f"held-out accuracy: {prediction.score():.3f}")
    return learner, task


if __name__ == "__main__":
    main()
