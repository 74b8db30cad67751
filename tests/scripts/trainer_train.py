"""An ordinary Transformers script. It knows nothing of tpunb."""

import os
import time

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint


class Slow(transformers.TrainerCallback):
    def on_step_end(self, *args, **kwargs):
        time.sleep(0.3 if os.path.exists("slow.txt") else 0)


def main():
    (args,) = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses()
    transformers.set_seed(0)
    sizes = {
        "vocab_size": 23,
        "n_positions": 8,
        "n_embd": 16,
        "n_layer": 1,
        "n_head": 2,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))
    rows = (torch.arange(16)[:, None] + 3 * torch.arange(8)) % 23
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = transformers.Trainer(model, args, train_dataset=data, callbacks=[Slow()])
    trainer.train(get_last_checkpoint(args.output_dir) if os.path.isdir(args.output_dir) else None)


if __name__ == "__main__":
    main()
