from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from attnkern._fitting import Dropout
from attnkern.student._marian import StudentDataset, build, learning
from attnkern.student._options import Guidance, choose_size
from attnkern.student._vocabulary import StudentVocabulary

TOKENIZER = SimpleNamespace(pad_token_id=9, eos_token_id=0, unk_token_id=1)
SOURCES, TARGETS = [[3, 4, 5, 6, 1], [5, 1]], [[4, 1], [3, 3, 4, 1]]


def student(site="encoder"):
    shape = choose_size(shape={"width": 16, "feed_forward": 32, "init_std": 0.3})[0]
    source, target = StudentVocabulary.of([range(2, 7)], TOKENIZER), StudentVocabulary.of([[4, 7]], TOKENIZER)
    model = build(shape, source, target, 16, 8, Guidance("attention", site=site).injection(shape), 0)
    maps = [torch.rand(len(target), len(source)) for source, target in zip(SOURCES, TARGETS, strict=True)]
    sources, targets = ([torch.tensor(ids) for ids in side] for side in (SOURCES, TARGETS))
    return model, StudentDataset(sources, targets, maps, 0, [])


def test_a_trimmed_vocabulary_keeps_what_the_data_uses():
    vocabulary = StudentVocabulary.of([[7, 0], [4, 7, 0]], TOKENIZER)
    assert (len(vocabulary), vocabulary.pad, vocabulary.end, vocabulary.unknown) == (5, 0, 1, 2)
    assert vocabulary.decode(vocabulary.encode([7, 5, 4, 0])) == [7, 1, 4, 0]


@pytest.mark.parametrize("site", ["encoder", "cross"])
def test_a_padded_batch_trains_what_the_model_computes_for_each_pair_alone(site):
    model, lessons = student(site)
    with learning(model) as learner:
        states, labels, weight, *_ = learner.eval()(**lessons.batch([0, 1]))
    alone = [
        model(input_ids=source[None], labels=target[None], attribution=[map_]).logits[0]
        for source, target, map_ in zip(lessons.sources, lessons.targets, lessons.maps, strict=True)
    ]
    assert labels.tolist() == TARGETS[0] + TARGETS[1]
    torch.testing.assert_close(F.linear(states, weight), torch.cat(alone), rtol=1e-4, atol=1e-4)


def test_the_loops_dropout_stands_exactly_where_marians_does(monkeypatch):
    model, lessons = student()
    batch, theirs, ours = lessons.batch([0]), [], []
    monkeypatch.setattr(F, "dropout", lambda x, p, training: (theirs.append(x) if p else None, x)[1])
    monkeypatch.setattr(Dropout, "forward", lambda self, x: (ours.append(x), x)[1])
    with learning(model) as learner:
        learner.train()(**batch)
    assert not theirs
    model(**batch)
    assert len(ours) == 12
    torch.testing.assert_close(ours, theirs)


def test_the_papers_size_has_opus_mts_shape():
    shape, recipe = choose_size("paper")
    assert (shape.layers, shape.width, shape.heads, shape.feed_forward) == (6, 512, 8, 2048)
    assert (recipe.epochs, recipe.patience, shape.trim_vocabulary) == (20, 3, False)
