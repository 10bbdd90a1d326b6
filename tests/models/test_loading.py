import argparse
import json
import pathlib

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from longstraw import LongStrawConfig, UserError, export_run
from longstraw.models.load.checkpoints import list_checkpoints
from longstraw.models.load.opening import open_model
from longstraw.models.load.source import find_source
from longstraw.models.weights import count_weights
from tests.tiny import perturbed, random_ids, saved, tiny_model

IDS = random_ids(12)[None]


def opened(say=print, **settings):
    config = LongStrawConfig(device="cpu", dtype="float32", **settings)
    return open_model(config, find_source(config, None), say).eval()


def same(model, other):
    torch.testing.assert_close(model(IDS).logits, other(IDS).logits)


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_5_moe_text"])
@pytest.mark.parametrize(
    ("file", "key", "prefix"),
    [
        ("w.pt", None, ""),
        ("w.pth", "model", "module."),
        ("w.bin", "model_state_dict", "_orig_mod."),
        ("w.ckpt", "state_dict", "model."),
        ("w.safetensors", None, "module._orig_mod.model."),
    ],
)
def test_a_scripts_checkpoint_loads(family, file, key, prefix):
    base, trained = saved(tiny_model(family)), perturbed(tiny_model(family))
    state = {prefix + name: tensor.clone() for name, tensor in trained.state_dict().items()}
    beside = {"args": argparse.Namespace(out=pathlib.Path("x")), "loss": np.float64(1), "optimizer": {"state": {}}}
    save_file(state, file) if "safe" in file else torch.save({key: state, **beside} if key else state, file)
    said = []
    same(opened(said.append, model_name=base, init_from=file), trained)
    assert "none missing, none unexpected" in said[0]


def test_shards_under_any_index_load_as_the_models_own(tmp_path):
    trained = tiny_model()
    trained.config.save_pretrained("own")
    items = list(trained.state_dict().items())
    for number in range(2):
        torch.save(dict(items[number::2]), f"own/part{number}.bin")
    names = {name: f"part{number % 2}.bin" for number, (name, _) in enumerate(items)}
    (tmp_path / "own/weights.index.json").write_text(json.dumps({"weight_map": names}))
    same(opened(model_name="own"), trained)


@pytest.mark.parametrize("dropped", ["lm_head.weight", "model.embed_tokens.weight", None])
def test_tied_weights_may_be_stored_once_or_have_come_apart(dropped):
    base = saved(tiny_model(tie_word_embeddings=True))
    trained = perturbed(tiny_model(tie_word_embeddings=bool(dropped)))
    torch.save({name: tensor for name, tensor in trained.state_dict().items() if name != dropped}, "w.pt")
    same(opened(model_name=base, init_from="w.pt"), trained)


def test_another_vocabulary_is_kept_or_grown_if_asked():
    base, larger, smaller = saved(tiny_model()), tiny_model(vocab_size=300), tiny_model(vocab_size=200)
    torch.save(larger.state_dict(), "larger.pt")
    torch.save(smaller.state_dict(), "smaller.pt")
    same(opened(model_name=base, init_from="larger.pt"), larger)
    head = opened(model_name=base, init_from="smaller.pt", allow_partial_load=True).lm_head.weight
    assert len(head) == 258 and head[:200].equal(smaller.lm_head.weight)


def test_a_partial_load_is_an_error_unless_it_is_asked_for():
    base, trained = tiny_model(), perturbed(tiny_model())
    state = {name: tensor for name, tensor in trained.state_dict().items() if name != "model.norm.weight"}
    torch.save({**state, "value_head.weight": torch.ones(1)}, "w.pt")
    settings = {"model_name": saved(base), "init_from": "w.pt"}
    with pytest.raises(UserError, match=r"1 missing \(model.norm.weight\), 1 unexpected \(value_head.weight\)"):
        opened(**settings)
    model = opened(**settings, allow_partial_load=True)
    assert model.model.norm.weight.equal(base.model.norm.weight) and model.lm_head.weight.equal(trained.lm_head.weight)
    torch.save({"other.weight": torch.ones(1)}, "w.pt")
    with pytest.raises(UserError, match="none of this model's weights"):
        opened(**settings, allow_partial_load=True)


class Touches:
    def __reduce__(self):
        return open, ("touched", "w")


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickle_runs_no_code(tmp_path, is_zip):
    torch.save({"model": tiny_model().state_dict(), "x": Touches()}, "w.pt", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(UserError, match=r"could run code|not a file of plain tensors"):
        opened(model_name=saved(tiny_model()), init_from="w.pt")
    assert not (tmp_path / "touched").exists()


def test_an_adapter_loads_by_either_setting_and_only_whole(train):
    trainer, result = train()
    final = result.output_dir / "final"
    for settings in ({"model_name": result.output_dir}, {"model_name": result.config.model_name, "init_from": final}):
        same(opened(**settings), trainer.model.eval())
    for rank in ({}, {"lora_rank": 0}):
        same(train(model_name=final, learning_rate=0, **rank)[0].model.eval(), trainer.model)
    weights = load_file(final / "adapter_model.safetensors")
    save_file({name: tensor.clone() for name, tensor in list(weights.items())[1:]}, final / "adapter_model.safetensors")
    with pytest.raises(UserError, match="1 missing"):
        opened(model_name=final)


def test_an_adapter_trained_on_a_scripts_checkpoint_loads_on_it_in_stock_peft(train):
    torch.save({"model": perturbed(tiny_model()).state_dict()}, "w.pt")
    trainer, result = train(init_from="w.pt")
    same(AutoPeftModelForCausalLM.from_pretrained(result.output_dir / "final"), trainer.model.eval())


def test_the_tokenizer_may_be_named_apart(train, model_folder):
    tiny_model().save_pretrained("bare")
    assert train(model_name="bare", tokenizer_name=model_folder)[0].tokenizer.bos_token == "<s>"


def test_a_stock_file_name_may_hold_nested_weights():
    trained = tiny_model()
    trained.config.save_pretrained("own")
    torch.save({"model": trained.state_dict(), "torch": torch.__version__}, "own/pytorch_model.bin")
    same(opened(model_name="own"), trained)


@pytest.mark.parametrize("file", ["actor/model_world_size_1_rank_0.pt", "mp_rank_00_model_states.pt", "optimal.pt"])
def test_the_folder_of_one_step_loads(tmp_path, file):
    trained, path = perturbed(tiny_model()), tmp_path / "global_step_5" / file
    path.parent.mkdir(parents=True)
    torch.save(trained.state_dict(), path)
    torch.save({"state": {}}, path.with_name("optim_world_size_1_rank_0.pt"))
    same(opened(model_name=saved(tiny_model()), init_from="global_step_5"), trained)


@pytest.mark.parametrize(
    "steps",
    [
        {"acc90_step9_lr1e-5.pt": 9, "acc80_step10_lr1e-5.pt": 10},
        {"epoch=1-step=50.ckpt": 50, "epoch=2-step=10.ckpt": 10},
        {"ckpt_1_200_fp16.pt": 200, "ckpt_1_1000_fp16.pt": 1000},
        {"lora_rank_8_20-loss0.9.pt": 20, "lora_rank_8_100-loss0.35.pt": 100},
    ],
)
def test_a_checkpoints_step_is_told_from_its_other_numbers(tmp_path, steps):
    for name in steps:
        (tmp_path / name).touch()
    assert [(each.name, each.step) for each in list_checkpoints(tmp_path)] == list(steps.items())


def test_weights_that_share_memory_in_the_file_are_apart_in_an_untied_model():
    torch.save(tiny_model(tie_word_embeddings=True).state_dict(), "w.pt")
    model = opened(model_name=saved(tiny_model(tie_word_embeddings=False)), init_from="w.pt")
    assert model.lm_head.weight.data_ptr() != model.model.embed_tokens.weight.data_ptr()


def test_the_plan_counts_a_scripts_checkpoint_in_its_own_type():
    torch.save(tiny_model().state_dict(), "w.pt")
    config = LongStrawConfig(model_name=saved(tiny_model().bfloat16()), init_from="w.pt")
    assert count_weights(config, find_source(config, None), None, torch.bfloat16).loading_bytes > 0


def test_weights_that_were_never_gathered_are_refused():
    torch.save({name: torch.empty(0) for name in tiny_model().state_dict()}, "w.pt")
    with pytest.raises(UserError, match="holds no values"):
        opened(model_name=saved(tiny_model()), init_from="w.pt")


def test_an_adapter_is_not_put_on_another_folder_that_is_called_base(tmp_path):
    base = saved(tiny_model(), tmp_path / "models/base")
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig())
    adapted.save_pretrained("project/adapter")
    saved(perturbed(tiny_model()), "project/base")
    for name in ("project/adapter", "project/adapter/adapter_model.safetensors"):
        same(opened(model_name=name), adapted.eval())


@pytest.mark.filterwarnings("ignore:.*(save_embedding_layers|tie_word_embeddings)")
@pytest.mark.parametrize(("tokens", "targets"), [(270, ["q_proj"]), (258, ["q_proj", "lm_head"])])
def test_an_adapter_may_add_tokens_or_adapt_a_tied_head(train, tokens, targets):
    lm = AutoModelForCausalLM.from_pretrained(saved(tiny_model(tie_word_embeddings=True)))
    lm.resize_token_embeddings(tokens, mean_resizing=False)
    adapted = get_peft_model(lm, LoraConfig(target_modules=targets, init_lora_weights=False)).eval()
    adapted.save_pretrained("adapter")
    same(opened(model_name="adapter"), adapted)
    same(train(model_name="adapter", lora_rank=0, learning_rate=0, num_steps=1)[0].model.eval(), adapted)
    same(AutoModelForCausalLM.from_pretrained(export_run("adapter", "whole", merge=True).path), adapted)
    same(AutoPeftModelForCausalLM.from_pretrained(export_run("adapter", "apart").path), adapted)


def test_a_run_records_which_checkpoint_of_a_folder_it_began_from(train, tmp_path):
    (tmp_path / "theirs").mkdir()
    torch.save(tiny_model().state_dict(), "theirs/step_1.pt")
    config = train(init_from="theirs", tokenizer_name=saved(tiny_model()), num_steps=1)[1].config
    assert (config.init_from, config.tokenizer_name) == (str(tmp_path / "theirs/step_1.pt"), str(tmp_path / "model"))


def test_an_adapter_on_4_bits_is_not_merged_to_train_them(train):
    _, result = train(model_name=saved(tiny_model(hidden_size=64)), quantization="nf4", num_steps=1)
    with pytest.raises(UserError, match="4-bit weights cannot be trained"):
        train(model_name=result.output_dir, lora_rank=0)


def test_embeddings_that_came_with_an_adapter_are_saved_with_it_again(train, model_folder):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(model_folder), LoraConfig(target_modules=["v_proj"]))
    own = model.get_input_embeddings().weight.data.mul_(2)
    model.save_pretrained("adapter", save_embedding_layers=True)
    _, result = train(init_from="adapter", num_steps=1)
    again = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model_folder), result.output_dir / "final")
    assert again.get_input_embeddings().weight.equal(own)
