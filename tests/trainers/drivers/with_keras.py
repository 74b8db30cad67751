"""Keras's `fit` with DataParallel. The loss is shown in Keras's own bar, over three epochs."""

import keras
import witness

keras.utils.set_random_seed(0)
keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))
model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(16, "relu"), keras.layers.Dense(1)])
model.compile("adam", "mse")


class Witness(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs):
        witness.after_step(logs["loss"])


x, y = witness.batch(0, rows=32 * witness.args.steps // 3)
model.fit(x, y, batch_size=32, epochs=3, validation_data=witness.batch(1, rows=256), callbacks=[Witness()])
witness.finish(model.get_weights())
