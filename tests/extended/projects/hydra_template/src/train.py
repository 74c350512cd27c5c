"""A project in the style of lightning-hydra-template: every part is instantiated from Hydra's config."""

import hydra
import lightning
import rootutils

rootutils.setup_root(__file__, indicator=".project-root", pythonpath=True)


@hydra.main(version_base="1.3", config_path="../configs", config_name="train.yaml")
def main(config):
    lightning.seed_everything(config.seed, workers=True)
    data, model, logger = (hydra.utils.instantiate(config[name]) for name in ("data", "model", "logger"))
    callbacks = [*map(hydra.utils.instantiate, config.callbacks.values())]
    trainer = hydra.utils.instantiate(config.trainer, callbacks=callbacks, logger=logger)
    trainer.fit(model, datamodule=data)
    trainer.test(model, datamodule=data, ckpt_path="best", weights_only=False)


if __name__ == "__main__":
    main()
