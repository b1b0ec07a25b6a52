import pytest

from attnkern._runs.metrics import paired_bootstrap, score

REFERENCES = [f"the dog number {index} runs home" for index in range(30)]


def test_scores_come_with_signatures():
    found = score(["a b c d x"], ["a b c d e"])
    assert found["bleu"] == pytest.approx(100 * (4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25)
    assert "tok:13a" in found["signatures"]["bleu"]
    assert "nc:6" in found["signatures"]["chrf"]


@pytest.mark.parametrize(
    ("text", "tokeniser"),
    [
        ("小狗跑回家了", "zh"),
        ("子犬が家に帰った", "char"),
        ("the word 犬 means a dog", "13a"),
        ("ውሻው ወደ ቤት ሮጠ", "13a"),
        *((text, "char") for text in ("สุนัขวิ่งกลับบ้าน", "ខ្លាឃ្មុំដេក", "ཁྱི་ནང་ལ་རྒྱུག", "ꦲꦱꦸꦩ꧀ꦭꦪꦸ", "ꆈꌠꉙꀋꌧ", "ውሻው፡ወደ፡ቤት፡ሮጠ")),
    ],
)
def test_a_script_without_spaces_gets_its_tokeniser(text, tokeniser):
    found = score([text], [text])
    assert found["bleu"] == pytest.approx(100)
    assert f"tok:{tokeniser}|" in found["signatures"]["bleu"]


def test_only_a_real_difference_is_significant():
    worse = [text.replace("runs", "walks") if index % 3 else text for index, text in enumerate(REFERENCES)]
    better, same = (paired_bootstrap(system, worse, REFERENCES) for system in (REFERENCES, worse))
    assert max(better["bleu_p"], better["chrf_p"]) < 0.01
    assert same["bleu_p"] == same["chrf_p"] == 1
    assert same["bleu_interval"] > 0
    assert "bs:1000" in same["signature"]
