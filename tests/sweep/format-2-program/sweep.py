"""The program that wrote ``out``. Its last trial fails in its third epoch, at the first attempt."""

from model import Net

from lightning_qdaq import run_sweep


def train(trial):
    def fail_once(step):
        if (trial.params["lr"], trial.seed, trial.attempt, step) == (0.1, 1, 1, 9):
            raise SystemExit("The disk is away.")

    model = Net(trial.params["lr"], fail_once)
    trial.trainer(max_epochs=3, logger=False).fit(model, ckpt_path=trial.checkpoint)


if __name__ == "__main__":
    run_sweep(
        train,
        {"lr": [0.01, 0.1]},
        seeds=[0, 1],
        baseline={"lr": 0.01},
        monitor="val_loss",
        mode="min",
        devices=["cpu"],
        threads=1,
        on_failure="continue",
        out="out",
    )
