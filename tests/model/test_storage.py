import errno
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import save_file
from torch.testing import assert_close
from transformers import AutoModelForTokenClassification

import lmcredit as lc
from lmcredit.model import folders, storage

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
load, HEAD = lc.ActorCritic.from_pretrained, "value_head.safetensors"


def changed(model, bias=1.0):
    """Other weights, and a trained head that can be told by its bias."""
    model.lm.lm_head.weight.data *= 1 + bias
    model.value_head.output.bias.data.fill_(bias)
    return model


def assert_same(loaded, model):
    assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0, check_device=False)


def names(folder):
    return {path.name for path in folder.iterdir()}


@pytest.fixture
def saved(tiny_model, tmp_path):
    model = changed(tiny_model())
    model.save_pretrained(tmp_path)
    return model


def test_a_model_comes_back_with_its_head_and_gamma(build, tmp_path):
    model = changed(build(value_head="linear"))
    model.value_head.gamma = 0.5
    model.save_pretrained(tmp_path)
    assert_same(load(tmp_path), model)
    for dtype in (torch.bfloat16, torch.float16):
        head = load(tmp_path, dtype=dtype).value_head
        head.require_gamma(0.5)
    with pytest.raises(ValueError, match=r"fitted with gamma 0\.5.*gamma 1"):
        head.require_gamma(1)


def test_a_head_alone_is_saved_from_a_model_loaded_in_half_precision(saved, tmp_path):
    model = load(tmp_path, dtype=torch.bfloat16)
    model.value_head.output.bias.data.fill_(7)
    model.save_head(tmp_path)
    assert load(tmp_path).value_head.output.bias == 7
    assert_same(load(tmp_path).lm, saved.lm)


def test_a_version_1_head_opens(tiny_model, tmp_path):
    """Release 0.1.0 wrote this file: weights k/32, bias 1/2, centre 1/4 and spread 2."""
    tiny_model(value_head=None).save_pretrained(tmp_path)
    shutil.copy(Path(__file__).parent / "version_1" / HEAD, tmp_path)
    load(tmp_path, value_head=None).save_pretrained(tmp_path)
    head = load(tmp_path).value_head
    assert head.trained and head.gamma is None and head.layers == (2,)
    # A constant state normalises to 0, so the value is 1/2 − (1/8)·Σ k/32.
    assert head(torch.ones(1, 1, 32)).item() == pytest.approx(0.5 - 15.5 / 8)


def test_a_head_beside_other_weights_is_an_error(saved, tmp_path):
    changed(saved).lm.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="saved with other weights"):
        load(tmp_path)
    assert not load(tmp_path, value_head="pooled").value_head.trained


def test_an_unreadable_head_is_an_error(saved, tmp_path):
    save_file({}, tmp_path / HEAD, {"version": "3"})
    with pytest.raises(ValueError, match="version 3"):
        load(tmp_path)
    (tmp_path / HEAD).write_text("cut off")
    with pytest.raises(ValueError, match="damaged"):
        load(tmp_path)


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "disk full")])
def test_a_failed_save_leaves_the_old_checkpoint(saved, tiny_model, tmp_path, monkeypatch, failure):
    def fail(*_):
        raise failure

    before = names(tmp_path)
    monkeypatch.setattr(storage, "save_file", fail)
    with pytest.raises(type(failure)):
        changed(tiny_model(), 2).save_pretrained(tmp_path)
    assert_same(load(tmp_path), saved)
    assert names(tmp_path) == before


def test_a_crash_at_any_rename_leaves_one_whole_checkpoint(
    saved, tiny_model, tmp_path, monkeypatch, tmp_path_factory
):
    new, replace, crashes = changed(tiny_model(), 2), Path.replace, []
    (tmp_path / "notes.txt").write_text("mine")

    def copy_then_replace(source, target):
        crashes.append(shutil.copytree(tmp_path, tmp_path_factory.mktemp("crash") / "model"))
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_then_replace)
        new.save_pretrained(tmp_path)
    assert len(crashes) > 5
    for folder in [*crashes, tmp_path]:
        assert_same(load(folder), saved if folder == crashes[0] else new)
        assert (folder / "notes.txt").read_text() == "mine"
    monkeypatch.setattr(folders, "_ABANDONED_AFTER", -9)
    new.save_pretrained(crashes[0])
    assert names(crashes[0]) == names(tmp_path)  # the abandoned draft has gone


def test_a_rank_that_writes_no_weights_changes_nothing(saved, tiny_model, tmp_path, monkeypatch):
    other = changed(tiny_model(), 2)
    monkeypatch.setattr(other.lm, "save_pretrained", lambda folder: None)
    other.save_pretrained(tmp_path)
    assert_same(load(tmp_path), saved)


def test_older_files_never_shadow_the_new_ones(saved, tiny_model, tmp_path, monkeypatch):
    new = changed(tiny_model(), 2)
    whole = new.lm.save_pretrained
    monkeypatch.setattr(new.lm, "save_pretrained", lambda to: whole(to, max_shard_size="50KB"))
    new.tokenizer.chat_template = None
    new.save_pretrained(tmp_path)
    loaded = load(tmp_path)
    assert_same(loaded, new)
    assert loaded.tokenizer.chat_template is None


def test_a_merged_model_replaces_its_adapter(saved, with_lora, tmp_path):
    folder = tmp_path / "run"
    folder.mkdir(), (folder / "README.md").write_text("mine")
    adapted = with_lora(load(tmp_path))
    adapted.save_pretrained(folder)
    assert_same(loaded := load(folder), adapted)
    assert any(weight.requires_grad for weight in loaded.lm.parameters())
    merged = changed(lc.ActorCritic(adapted.lm.merge_and_unload(), adapted.tokenizer))
    merged.save_pretrained(folder)
    assert_same(load(folder), merged)
    assert (folder / "README.md").read_text() == "mine"


@pytest.mark.parametrize(("name", "place"), [("default", ""), ("mine", "run")])
def test_an_adapter_by_any_name_and_in_its_bases_folder(
    saved, with_lora, logprobs, tmp_path, name, place
):
    adapted = with_lora(load(tmp_path), name=name).eval()
    adapted.save_pretrained(tmp_path / place)
    assert_close(logprobs(load(tmp_path / place)), logprobs(adapted))


def test_an_adapter_as_peft_saves_it_and_in_a_subfolder(saved, with_lora, tmp_path):
    adapted = with_lora(load(tmp_path))
    adapted.lm.save_pretrained(tmp_path / "top" / "adapter")
    for loaded in (load(tmp_path / "top" / "adapter"), load(tmp_path / "top", subfolder="adapter")):
        assert_same(loaded, adapted)
        assert loaded.tokenizer.encode("Hi") == saved.tokenizer.encode("Hi")


def test_saving_without_a_head_loses_no_trained_one(saved, tmp_path):
    bare, head = load(tmp_path, value_head=None), (tmp_path / HEAD).read_bytes()
    bare.save_pretrained(tmp_path)
    assert_same(load(tmp_path), saved)
    bare.lm.lm_head.weight.data *= 2
    with pytest.warns(UserWarning, match="head of other weights"):
        bare.save_pretrained(tmp_path)
    assert not load(tmp_path).value_head.trained
    assert (tmp_path / "value_head.previous.safetensors").read_bytes() == head


def test_a_head_that_could_not_be_fetched_is_an_error(tmp_path, monkeypatch):
    def offline(*_, **__):
        raise LocalEntryNotFoundError("no connection")

    monkeypatch.setattr(storage, "hf_hub_download", offline)
    with pytest.raises(OSError, match="cannot tell whether"):
        storage.load_head("someone/model", cache_dir=tmp_path)
    cache = tmp_path / "models--someone--model"  # where the Hub's client notes a file's absence
    for folder in ("refs", "snapshots/abc", ".no_exist/abc"):
        (cache / folder).mkdir(parents=True)
    (cache / "refs" / "main").write_text("abc"), (cache / ".no_exist/abc" / HEAD).touch()
    assert storage.load_head("someone/model", cache_dir=tmp_path) is None


@pytest.mark.parametrize(("tied", "message"), [(False, "would be random"), (True, "score.bias")])
def test_another_librarys_critic_is_refused(tiny_model, tmp_path, tied, message):
    model = tiny_model(num_labels=1, tie_word_embeddings=tied)
    AutoModelForTokenClassification.from_config(model.lm.config).save_pretrained(tmp_path)
    model.tokenizer.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)
