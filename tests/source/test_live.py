"""Models in memory, judged by their saved folders and by PEFT's own forward pass."""

import subprocess
import sys
import tracemalloc
from concurrent.futures import ProcessPoolExecutor

import pytest

import ggtools
from tests.source.test_lora import ADAPTERS, train
from tests.support import oracles
from tests.support.logits import assert_close, our_logits
from tests.vision import support as vision

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IDS = [5, 70, 300, 7, 70, 511, 9]
LINEAR = ["q_proj", "down_proj"]
EXPERTS = ["experts.down_proj", "experts.gate_up_proj"]


def tokenizer_of(folder):
    return oracles.library("transformers").AutoTokenizer.from_pretrained(folder)


def assert_same_tensors(first, second):
    found = ggtools.diff(first, second)
    assert found.identical_tensors
    assert not (found.changed or found.added or found.removed)


def assert_as_its_folder(model, folder, out, quant=None, **options):
    ggtools.convert(model, out, quant, tokenizer=False)
    ggtools.convert(folder, saved := out.with_name("saved.gguf"), quant, tokenizer=False, **options)
    assert_same_tensors(out, saved)


def assert_computes_the_same(model, out):
    ggtools.convert(model, out, tokenizer=False, force=True)
    assert_close(our_logits(out, IDS), oracles.transformers_logits(model, IDS), 1e-3)


def shake(model, word="lora_"):
    torch = oracles.library("torch")
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if word in name:
                parameter.add_(0.05 * torch.randn(parameter.shape))
    return model


def adapted(folder, **settings):
    peft = oracles.library("peft")
    oracles.library("torch").manual_seed(0)
    config = peft.LoraConfig(**{"r": 4, "target_modules": LINEAR} | settings)
    return shake(peft.get_peft_model(oracles.load_in_transformers(folder), config))


def test_a_model_gives_the_file_that_its_folder_does_and_is_not_changed(tiny, tmp_path, out):
    torch = oracles.library("torch")
    model = oracles.load_in_transformers(tiny("llama")).bfloat16().train()
    tokenizer = tokenizer_of(tiny("llama"))
    tokenizer.chat_template = "{{ messages[0].content }}!"
    model.generation_config.update(do_sample=True, temperature=0.3)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    config = model.config.to_json_string()

    result = ggtools.convert(model, out, "q4_k", tokenizer=tokenizer, verify=True)
    assert result.files[0].report.proof.kind == "rounding"
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
    assert model.training
    assert model.config.to_json_string() == config
    assert str(tiny("llama").parent).encode() not in out.read_bytes()

    model.save_pretrained(folder := tmp_path / tiny("llama").name)
    tokenizer.save_pretrained(folder)
    ggtools.convert(folder, saved := tmp_path / "saved.gguf", "q4_k")
    assert out.read_bytes() == saved.read_bytes()

    assert ggtools.verify(model, out).ok
    tokenizer.chat_template += "?"
    assert "template" in ggtools.verify(model, out, tokenizer=tokenizer).faults[0]
    assert not ggtools.verify(shake(model, "1.mlp"), out).ok


@pytest.mark.parametrize(
    "case", ["llama-tied-mqa", "gpt2", "mixtral", "qwen3.5-moe", "gpt-oss", "gemma4-moe"]
)
def test_tied_heads_and_fused_experts(tiny, out, case):
    assert_as_its_folder(oracles.load_in_transformers(tiny(case)), tiny(case), out)


def test_a_processor_gives_the_projector_too(tmp_path, out):
    transformers = oracles.library("transformers")
    model = vision.make_model("gemma3")
    folder = vision.save_model(tmp_path / "model", "gemma3", model)
    marks = {"boi_token": "<s>", "eoi_token": "</s>", "image_token": "<unk>"}
    processor = transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessorPil.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=marks),
    )
    ours = ggtools.convert(model, out, tokenizer=processor).files
    theirs = ggtools.convert(folder, tmp_path / "saved.gguf").files
    assert_same_tensors(ours[0].path, theirs[0].path)
    vision.assert_same_projector(ours[1].path, theirs[1].path)
    result = ggtools.convert(model, tmp_path / "text.gguf", tokenizer=processor.tokenizer)
    assert any("no projector" in note for note in result.notes)


def test_wrappers_and_strided_weights(tiny, out):
    torch = oracles.library("torch")
    model = oracles.load_in_transformers(tiny("llama"))
    weight = model.model.layers[0].mlp.up_proj.weight
    weight.data = weight.data.T.contiguous().T
    model.model.layers[1] = torch.compile(model.model.layers[1], backend="eager")
    store = oracles.library("torch.testing._internal.distributed.fake_pg").FakeStore()  # No socket.
    torch.distributed.init_process_group("fake", store=store, rank=0, world_size=1)
    try:
        wrapped = torch.compile(torch.nn.parallel.DistributedDataParallel(model), backend="eager")
        assert_as_its_folder(wrapped, tiny("llama"), out)
    finally:
        torch.distributed.destroy_process_group()


def test_no_weight_is_copied_whole(tiny, out):
    model = oracles.load_in_transformers(tiny("llama"))
    ggtools.convert(model, out, "f16", tokenizer=False)  # Imports what it needs.
    model.resize_token_embeddings(1 << 15, mean_resizing=False)
    tracemalloc.start()
    ggtools.convert(model, out, "f16", tokenizer=False, threads=1, force=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < model.lm_head.weight.nbytes / 2


@pytest.mark.parametrize(
    "kind",
    [
        "rsLoRA",
        "patterns",
        "modules_to_save",
        "DoRA embeddings",
        "biases",
        "added tokens, trained alone",
        "tied, kept tied",
        "tied, embedding saved and head adapted",
        "Conv1D",
        "experts of mixtral",
        "a router's pattern",
    ],
)
def test_an_active_adapter_is_merged_as_its_folder_is(tiny, tmp_path, out, kind):
    case, settings = ADAPTERS[kind]
    new_tokens = ("<a>", "<b>") if kind.startswith("added") else ()
    model = train(tiny(case), adapter := tmp_path / "adapter", settings, new_tokens)
    assert_as_its_folder(model, tiny(case), out, lora=adapter)


def test_the_file_follows_the_state_of_the_adapters(tiny, out):
    peft = oracles.library("peft")
    model = shake(adapted(tiny("llama"), modules_to_save=["lm_head"]), "modules_to_save")
    other = peft.LoraConfig(r=2, lora_alpha=5, target_modules=["q_proj", "embed_tokens"])
    model.add_adapter("other", other)
    assert_computes_the_same(shake(model), out)
    with model.disable_adapter():
        assert_computes_the_same(model, out)
    with oracles.library("peft.helpers").rescale_adapter_scale(model, 0.3):
        assert_computes_the_same(model, out)
    model.merge_adapter()
    assert_computes_the_same(model, out)
    model.base_model.disable_adapter_layers()
    with pytest.raises(ggtools.GGToolsError, match="unmerge_adapter"):
        ggtools.convert(model, out, tokenizer=False, force=True)
    model.base_model.enable_adapter_layers()
    model.unmerge_adapter()
    model.set_adapter("other")
    assert_computes_the_same(model, out)
    assert_computes_the_same(model.merge_and_unload(), out)


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("llama", {"target_modules": ["q_proj", "embed_tokens"]}),
        ("qwen3-moe", {"target_modules": [], "target_parameters": EXPERTS}),
    ],
)
def test_several_active_adapters_add_up(tiny, out, case, settings):
    model = adapted(tiny(case), **settings)
    model.add_adapter("other", oracles.library("peft").LoraConfig(r=2, lora_alpha=5, **settings))
    model.base_model.set_adapter(["default", "other"])
    assert_computes_the_same(shake(model), out)


def test_an_adapter_that_transformers_holds_or_that_changed_its_base(tiny, out):
    model = oracles.load_in_transformers(tiny("llama"))
    model.add_adapter(oracles.library("peft").LoraConfig(target_modules=LINEAR))
    assert "changes nothing" in ggtools.convert(model, out, tokenizer=False).notes[0]
    assert_computes_the_same(shake(model), out)
    assert_computes_the_same(adapted(tiny("llama"), init_lora_weights="pissa"), out)


def test_an_adapter_file_is_written_unless_the_base_has_changed(tiny, tmp_path, out):
    model = adapted(tiny("llama"))
    model.save_pretrained(adapter := tmp_path / "adapter")
    ggtools.convert(model, out, adapter=True, verify=True)
    ggtools.convert(tiny("llama"), saved := tmp_path / "saved.gguf", lora=adapter, adapter=True)
    assert_same_tensors(out, saved)
    for key, value in {"init_lora_weights": "pissa", "bias": "all"}.items():
        with pytest.raises(ggtools.GGToolsError, match=key):
            ggtools.convert(adapted(tiny("llama"), **{key: value}), out, adapter=True, force=True)


def test_qlora(tiny, tmp_path, out):
    oracles.library("bitsandbytes")
    transformers, peft = oracles.library("transformers"), oracles.library("peft")
    scheme = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tiny("llama"), quantization_config=scheme, device_map="cpu"
    )
    model.save_pretrained(base := tmp_path / "base")
    model = shake(peft.get_peft_model(model, peft.LoraConfig(target_modules=LINEAR)))
    model.save_pretrained(adapter := tmp_path / "adapter")
    assert_as_its_folder(model, base, out, lora=adapter)
    model.base_model.model.model.layers[0].mlp.up_proj.weight.quant_state.packing_format_for_cpu = 1
    with pytest.raises(ggtools.GGToolsError, match="reordered"):
        ggtools.convert(model, out, tokenizer=False, force=True)


def test_what_cannot_be_read_rightly_is_refused(tiny, tmp_path, out):
    torch, peft = oracles.library("torch"), oracles.library("peft")

    def load():
        return oracles.load_in_transformers(tiny("llama"))

    def refused(words, model, **options):
        with pytest.raises(ggtools.GGToolsError, match=words):
            ggtools.convert(model, out, **{"tokenizer": False} | options)
        assert not list(out.parent.iterdir())

    model = load()
    refused("pass tokenizer=tokenizer", model, tokenizer=True)
    refused("not a tokenizer", model, tokenizer=model.config)
    refused("must hold its own", tiny("llama"), tokenizer=tokenizer_of(tiny("llama")))
    refused("holds its base", model, base=tiny("llama"))
    refused("not a transformers", torch.nn.Sequential(model))
    with ProcessPoolExecutor(1) as pool:
        refused("other processes", model, executor=pool)
    model.config.quantization_config = {"quant_method": "gptq"}
    refused("quantized by gptq", model)
    refused("offloaded", oracles.library("accelerate").disk_offload(load(), tmp_path / "offload"))
    refused("active adapter", adapted(tiny("llama")), lora=tmp_path)
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    refused("PROMPT_TUNING", peft.get_peft_model(load(), prompt))
    model = shake(peft.get_peft_model(load(), peft.IA3Config()), "ia3_l")
    refused("IA3, not LoRA", model)
    model.merge_adapter()
    assert_computes_the_same(model, out)


def test_torch_is_not_imported():
    script = "import sys, ggtools.source.live.folders; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
