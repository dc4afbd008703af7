"""Small training programs on real libraries. Each has `main(config)`, and runs as a script with `--lr=...` too."""

import textwrap

AS_SCRIPT = """
if __name__ == "__main__":
    import sys
    main({name[2:]: value if name == "--out" else float(value) for name, value in (x.split("=", 1) for x in sys.argv[1:])})
"""

# Its loss is (1 - 2 lr) ** (2 epoch), as it takes one step in an epoch.
LIGHTNING_MODEL = """
import lightning, torch

class Model(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.lr, self.weight = lr, torch.nn.Parameter(torch.ones(1))

    def training_step(self, batch):
        self.log("train_loss", loss := self.weight.square().sum())
        return loss

    def validation_step(self, batch):
        self.log("loss", self.weight.square().sum(), prog_bar=True, batch_size=1, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)

def rows():
    return torch.utils.data.DataLoader(torch.zeros(1))
"""
LIGHTNING = f"""{LIGHTNING_MODEL}
def main(config):
    lightning.Trainer(max_epochs=4, default_root_dir=config["out"], accelerator="cpu").fit(Model(config["lr"]), rows(), rows())
"""

TRAINER_MODEL = """
import torch, transformers

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, labels):
        return {"loss": self.weight.square().sum()}

def trainer(config, **options):
    arguments = transformers.TrainingArguments(
        config["out"], learning_rate=config["lr"], optim="sgd", lr_scheduler_type="constant", max_grad_norm=0,
        num_train_epochs=4, eval_strategy="epoch", save_strategy="epoch", use_cpu=True, report_to="none",
    )
    rows = [{"labels": 0.0}] * 2
    return transformers.Trainer(Model(), arguments, train_dataset=rows, eval_dataset=rows, **options)
"""
TRAINER = f"""{TRAINER_MODEL}
def main(config):
    trainer(config).train()
"""


def loop(setup, log):
    """The same curve, given to a library by the line `log`."""
    body = f"""
        def main(config):
            {setup}
            for epoch in range(1, 5):
                loss = (1 - 2 * config["lr"]) ** (2 * epoch)
                {log}
    """
    return textwrap.dedent(body)


TENSORBOARD = loop(
    "import torch.utils.tensorboard as board; writer = board.SummaryWriter(config['out'])",
    "writer.add_scalar('loss', loss, epoch); writer.flush()",
)
TENSORBOARD_X = loop(
    "import tensorboardX; writer = tensorboardX.SummaryWriter(config['out'])", "writer.add_scalar('loss', loss, epoch)"
)
MLFLOW = loop(
    "import mlflow; mlflow.set_experiment('mine'); mlflow.log_params({'optimizer': 'sgd', 'seed': 42}); mlflow.log_text('hello', 'notes/a.txt')",
    "mlflow.log_metric('loss', loss, step=epoch)",
)
AUTOLOG = """
import mlflow
from sklearn.linear_model import Ridge

def main(config):
    mlflow.sklearn.autolog(log_models=False, log_datasets=False)
    with mlflow.start_run():
        Ridge(alpha=config["lr"]).fit([[0], [1], [2]], [0, 1, 2])
"""
WANDB = loop("import wandb; wandb.init(mode='offline', dir=config['out'])", "wandb.log({'loss': loss})")


def loss(lr, epoch):
    return (1 - 2 * lr) ** (2 * epoch)
