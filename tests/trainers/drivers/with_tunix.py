"""Tunix's PeftTrainer on its toy model. It logs to TensorBoard and W&B through listeners that it leaves with JAX."""

import jax
import numpy as np
import optax
import witness
from flax import nnx
from tunix.sft import metrics_logger, peft_trainer, utils
from tunix.tests import test_common


class Witness:
    def on_train_step_end(self, trainer, step, loss, *_):
        witness.after_step(loss)

    def __getattr__(self, other_hook):
        return lambda *_: None


def model_inputs(batch):
    return {
        "input_tokens": batch.input_tokens,
        "input_mask": batch.input_mask,
        "positions": utils.build_positions_from_mask(batch.input_mask),
        "attention_mask": utils.make_causal_attn_mask(batch.input_mask),
    }


tokens = np.random.default_rng(0).integers(1, 9, (witness.args.steps, 8, 16))
data = [peft_trainer.TrainingInput(input_tokens=rows, input_mask=rows > 0) for rows in tokens]
logs = metrics_logger.MetricsLoggerOptions(log_dir=f"{witness.args.notes}.logs")
config = peft_trainer.TrainingConfig(eval_every_n_steps=10**6, max_steps=len(data), metrics_logging_options=logs)
with jax.set_mesh(jax.make_mesh((jax.device_count(), 1), ("fsdp", "tp"), (jax.sharding.AxisType.Auto,) * 2)):
    model = nnx.jit(lambda: test_common.ToyTransformer(test_common.ModelConfig(num_layers=1), rngs=nnx.Rngs(0)))()
    trainer = peft_trainer.PeftTrainer(model, optax.adam(0.01), config).with_gen_model_input_fn(model_inputs)
    trainer.with_training_hooks(Witness())
    trainer.train(data)
witness.finish(nnx.state(model, nnx.Param))
