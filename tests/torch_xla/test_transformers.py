"""Transformers' Trainer, each time on workers that have run nothing, beside plain torch."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import tpunb
from tests.support.plain import curve, read_scalars
from tests.support.processes import wait_until
from tests.torch_xla.models import mean_by_step

pytestmark = pytest.mark.timeout(900)
GPT = """
import torch, transformers
def gpt():
    torch.manual_seed(0)
    sizes = dict(vocab_size=23, n_positions=8, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))
rows = (torch.arange(16)[:, None] + 3 * torch.arange(8)) % 23
"""


@pytest.fixture
def tpu(two_hosts):
    with tpunb.connect(two_hosts, backend="torch_xla") as connected:
        yield connected


def test_a_transformers_trainer_saves_a_model_that_reloads_to_the_same_loss(tpu, tmp_path, monkeypatch):
    run = tpu.train(f"""{GPT}
config = dict(xla=True, xla_fsdp_v2=True, xla_fsdp_grad_ckpt=True)
args = transformers.TrainingArguments("{tmp_path}", 16, max_steps=3, learning_rate=0.01, logging_steps=1, fsdp=True, fsdp_config=config)
trainer = transformers.Trainer(gpt(), args, train_dataset=[dict(input_ids=r, labels=r) for r in rows], callbacks=[tpunb.torch.TrainerCallback()])
trainer.train()
trainer.save_model()
final = trainer.model(input_ids=rows.to("xla"), labels=rows.to("xla")).loss.item()
""")
    monkeypatch.setenv("USE_TORCH_XLA", "0")
    exec(GPT, scope := {})
    model, report = scope["transformers"].GPT2LMHeadModel.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()) and model.lm_head.weight is model.transformer.wte.weight
    start, end = (m(input_ids=scope["rows"], labels=scope["rows"]).loss.item() for m in (scope["gpt"](), model))
    assert end == pytest.approx(tpu.pull("final"), rel=1e-4) and end < start - 0.1 and len(mean_by_step(run)) == 3
    assert repr(run).endswith(": finished>")
    again = "transformers.Trainer(gpt(), args, train_dataset=trainer.train_dataset, callbacks=[tpunb.torch.TrainerCallback()])"
    np.testing.assert_allclose(mean_by_step(tpu.train(f"{again}.train()")), mean_by_step(run), rtol=1e-4)
    assert tpu.eval("{'jax', 'torchax'} & set(__import__('sys').modules)") == [set()] * 2


PRETRAINED = """
import torch, transformers
def make_trainer(directory, callbacks=(), **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", n_layer=1, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    # With Adam's usual epsilon, rounding in a gradient that is nearly zero would move its weight by a whole step.
    args = transformers.TrainingArguments(
        directory, 4, max_steps=4, save_steps=2, learning_rate=1e-4, adam_epsilon=1e-4, logging_steps=1, **options)
    rows = 1000 + 37 * torch.arange(16 * 8).reshape(16, 8) % 101
    return transformers.Trainer(model, args, train_dataset=[dict(input_ids=r, labels=r) for r in rows], callbacks=list(callbacks))
"""
ON_THE_SLICE = """
trainer = make_trainer("{directory}", [tpunb.torch.TrainerCallback()], fsdp=True, fsdp_config=dict(xla=True, xla_fsdp_v2=True))
"""


def test_a_pretrained_model_trains_and_resumes_to_the_weights_of_plain_transformers(tpu, tmp_path):
    plain = f"{PRETRAINED}\nmake_trainer('{tmp_path}/plain', use_cpu=True).train()"
    subprocess.run([sys.executable, "-c", plain], env=os.environ | {"USE_TORCH_XLA": "0"}, check=True)
    expected = safetensors.torch.load_file(tmp_path / "plain/checkpoint-4/model.safetensors")

    def train(code):
        """Returns the losses, once the weights have been checked."""
        run = tpu.train(code)
        assert repr(run).endswith(": finished>") and tpu.eval("trainer.state.global_step") == [4, 4]
        (tmp_path / "slice/checkpoint-4/model.safetensors").rename(tmp_path / "weights")  # so each run writes its own
        torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "weights"), expected, atol=2e-6, rtol=0)
        return mean_by_step(run)

    setup = PRETRAINED + ON_THE_SLICE.format(directory=tmp_path / "slice")
    resume = f"trainer.train(resume_from_checkpoint='{tmp_path}/slice/checkpoint-2')"
    losses = train(f"{setup}trainer.train()")
    assert len(losses) == 4
    tpu.restart()
    np.testing.assert_allclose(train(setup + resume), losses[2:], rtol=1e-4)
    np.testing.assert_allclose(train(resume), losses[2:], rtol=1e-4)  # into a model that is already wrapped


def test_an_unchanged_trainer_script_gives_its_plain_losses_through_a_pause_and_a_resume(tpu, tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    shutil.copy(Path(__file__).parents[1] / "scripts/trainer_train.py", "train.py")
    flags = [
        "--max_steps",
        "14",
        "--per_device_train_batch_size",
        "16",
        "--learning_rate",
        "0.01",
        "--lr_scheduler_type",
        "constant",
        "--save_steps",
        "2",
        "--logging_steps",
        "1",
        "--optim",
        "adamw_torch",
        "--report_to",
        "tensorboard",
        "--dataloader_pin_memory",
        "false",
        "--output_dir",
    ]
    env = os.environ | {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1", "USE_HUB_KERNELS": "NO"}
    subprocess.run([sys.executable, "train.py", *flags, tmp_path / "plain"], env=env, check=True)
    expected = read_scalars(next((tmp_path / "plain/runs").iterdir()), "train/loss")

    Path("slow.txt").touch()
    first = tpu.run_script("train.py", [*flags, tmp_path / "ours"], background=True)
    wait_until(lambda: len(curve(first, "train/loss")) > 2 or first.state != "running", 300)
    first.pause()
    (step,) = set(tpu.eval("trainer.state.global_step"))
    assert "wte" in tpu.sharding("model").text()
    first.resume()
    wait_until(lambda: len(curve(first, "train/loss")) > step)
    assert first.stop().state == "stopped"
    Path("slow.txt").unlink()
    second = tpu.run_script("train.py", [*flags, tmp_path / "ours"])
    assert min(curve(second, "train/loss")) > 2 and second.dashboard().figures.done == len(curve(second, "train/loss"))
    assert curve(first, "train/loss") | curve(second, "train/loss") == pytest.approx(expected, rel=1e-5)
