"""Adapters, quantised weights and added languages: each gives the plain model's result, or one line before any work."""

import copy

import peft
import pytest
import torch
from torch.utils._pytree import tree_map

from attnkern._core.errors import InputError
from attnkern._decoding.loading import load_tokenizer
from attnkern.attribution import attribute
from attnkern.probing import counterfactual_logits, probe
from attnkern.student import open_student, train
from tests.probing.language_models import byte_tokenizer, language_model
from tests.probing.translators import marian_tokenizer, multilingual_tokenizer, translator
from tests.same_results import assert_same_maps, assert_same_records

TEXTS = ["The cat sat.", "A dog"], ["A hill is near.", "Two men"]
RANDOM = {"r": 2, "init_lora_weights": False}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return marian_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def studies(tmp_path, tokenizer):
    def probed(model, out, **options):
        options = {"tokenizer": tokenizer, "target_lang": "de", "max_new_tokens": 4, "kinds": "uniform", **options}
        return probe(model, TEXTS[0], out=tmp_path / f"{out}-probe", progress=False, **options)

    def attributed(model, out):
        methods = ["saliency", "value_zeroing"]
        return attribute(model, *TEXTS, tokenizer=tokenizer, method=methods, out=tmp_path / out, progress=False)

    return probed, attributed


def adapted(model, config):
    torch.manual_seed(0)
    return peft.get_peft_model(model, config).eval()


def base(tokenizer, family="marian"):
    untied = {"tie_word_embeddings": False} if family == "marian" else {}
    return translator(family, vocab_size=len(tokenizer), **untied)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("marian", peft.LoraConfig(task_type="SEQ_2_SEQ_LM", target_modules=["q_proj", "fc1", "lm_head"], **RANDOM)),
        ("marian", peft.LoraConfig(target_modules=["v_proj", "embed_tokens"], modules_to_save=["lm_head"], **RANDOM)),
        ("t5", peft.IA3Config(task_type="SEQ_2_SEQ_LM", init_ia3_weights=False)),
    ],
    ids=["LoRA", "embeddings", "IA3"],
)
def test_an_adapter_in_memory_gives_its_merged_copys_results(studies, tokenizer, family, config):
    probed, attributed = studies
    model = adapted(base(tokenizer, family), config)
    merged = copy.deepcopy(model).merge_and_unload()
    assert_same_records(probed(model, "adapted"), probed(merged, "merged"))
    assert_same_maps(attributed(model, "adapted"), attributed(merged, "merged"), "saliency")
    ids = torch.tensor([[5, 9, 20, 1]])
    found, expected = (counterfactual_logits(one, ids, ids, seed=0) for one in (model, merged))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("added", [0, 2])
def test_an_adapters_folder_goes_on_its_base_model(studies, tmp_path, added):
    (probed, _), tokenizer, model = studies, byte_tokenizer(), language_model("llama")
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "base")
    model = type(model).from_pretrained(tmp_path / "base")
    if added:
        tokenizer.add_tokens(["cat", "dog"])
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        tokenizer.save_pretrained(tmp_path / "adapter")
    model = adapted(model, peft.LoraConfig(task_type="CAUSAL_LM", use_dora=True, **RANDOM))
    model.save_pretrained(tmp_path / "adapter")
    found = probed(tmp_path / "adapter", "folder", tokenizer=None, template="{source}:")
    assert_same_records(found, probed(model.merge_and_unload(), "merged", tokenizer=tokenizer, template="{source}:"))

    config = tmp_path / "adapter/adapter_config.json"
    config.write_text(config.read_text().replace('"q_proj"', '"q_proj", "k_proj"'))
    with pytest.raises(InputError, match="missing adapter keys"):
        probed(tmp_path / "adapter", "partial", tokenizer=None, template="{source}:")


def test_an_adapter_that_adds_tokens_is_refused(studies, tokenizer, tmp_path):
    model = adapted(base(tokenizer, "t5"), peft.PrefixTuningConfig(task_type="SEQ_2_SEQ_LM", num_virtual_tokens=2))
    model.save_pretrained(tmp_path / "adapter")
    for study in studies:
        for given in (model, tmp_path / "adapter"):
            with pytest.raises(InputError, match="adapter of the kind PREFIX_TUNING"):
                study(given, "out")
    assert [path.name for path in tmp_path.iterdir()] == ["adapter"]


def test_a_model_that_was_made_in_inference_mode(studies, tokenizer):
    with torch.inference_mode():
        model = base(tokenizer)
    assert_same_maps(studies[1](model, "inference"), studies[1](base(tokenizer), "usual"), "saliency")


class Int8(torch.Tensor):
    """A weight as torchao keeps it: a float32 tensor to look at, which holds integers and a scale."""

    def __new__(cls, levels, scale):
        weight = torch.Tensor._make_wrapper_subclass(cls, levels.shape, dtype=torch.float32)
        weight.levels, weight.scale = levels, scale
        return weight

    def __tensor_flatten__(self):
        return ["levels", "scale"], None

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear:
            args = tree_map(lambda x: x.levels * x.scale if isinstance(x, cls) else x, args)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        assert function is torch.ops.aten.detach.default
        return cls(args[0].levels, args[0].scale)


def test_quantised_weights_are_probed_and_take_no_gradient(studies, tokenizer, tmp_path):
    (probed, attributed), model, rounded = studies, base(tokenizer), base(tokenizer)
    for layer, plain in zip(model.modules(), rounded.modules(), strict=True):
        if isinstance(layer, torch.nn.Linear):
            scale = layer.weight.detach().abs().max() / 127
            levels = (layer.weight.detach() / scale).round().to(torch.int8)
            layer.weight = torch.nn.Parameter(Int8(levels, scale), requires_grad=False)
            plain.weight.data = levels * scale
    assert_same_records(probed(model, "int8"), probed(rounded, "rounded"))
    model.lm_head.weight.levels[0, 0] += 1
    with pytest.raises(InputError, match="differs in model"):
        probed(model, "int8")
    for refused in (lambda: attributed(model, "out"), lambda: probed(model, "out", search=1)):
        with pytest.raises(InputError, match="this model is quantised"):
            refused()
    assert not list(tmp_path.glob("out*"))


@pytest.mark.parametrize(
    ("name", "family", "token"), [("mbart50", "mbart", "gsw_CH"), ("m2m100", "m2m_100", "__gsw__")]
)
def test_a_student_of_an_added_language_opens_again(tmp_path, name, family, token):
    tokenizer, code = multilingual_tokenizer(name, tmp_path), token.strip("_")
    tokenizer.add_tokens(list(getattr(tokenizer, "lang_token_to_id", ())), special_tokens=True)  # as M2M100's files do
    tokenizer.add_tokens([token], special_tokens=True)
    teacher = translator(family, vocab_size=max(tokenizer.get_vocab().values()) + 1)
    options = {"source_lang": code, "target_lang": "de", "epochs": 1, "shape": {"width": 8, "layers": 1}}
    train(teacher, *TEXTS, tokenizer=tokenizer, out=tmp_path / "student", progress=False, **options)
    assert len(open_student(tmp_path / "student").translate(TEXTS[0])) == 2
    saved = load_tokenizer(str(tmp_path / "student/teacher_tokenizer"))
    assert saved.convert_ids_to_tokens(saved("A dog")["input_ids"])[0] == token


def test_a_chat_template_always_prints_the_same_date(studies):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{{ strftime_now('%d %b %Y, %H:%M') }} {{ messages[0].content }}"
    record = next(studies[0](language_model("llama"), "run", tokenizer=tokenizer, chat=True).sentences())
    assert tokenizer.decode(record["source_ids"]) == "26 Jul 2024, 00:00 The cat sat."
