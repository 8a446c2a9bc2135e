"""How `--help` groups the commands, and an example of each."""

from typing import Any

from typer.core import TyperGroup

EXAMPLES_BY_TASK = {
    "From your photographs to a model": {
        "fit": "longtail fit photos/ -o model",
        "predict": "longtail predict model new-photos/ --triage -o predictions.csv",
        "review": "longtail review predictions.csv -o to-review",
        "tally": "longtail tally predictions.csv -o final --corrections corrections.csv",
        "evaluate": "longtail evaluate model held-out/ --triage",
    },
    "Improving a collection": {
        "check": "longtail check photos/",
        "audit": "longtail audit photos/ -o audit",
        "select": "longtail select model new-photos/ -n 100 -o to-label",
        "split": "longtail split photos/ -o split.csv --test 15 --val 5",
    },
    "Running a study": {
        "demo": "longtail demo",
        "init": "longtail init photos/ --preset cpu",
        "plan": "longtail plan study.yaml",
        "run": "longtail run study.yaml --max-hours 8",
        "status": "longtail status study.yaml",
        "stop": "longtail stop study.yaml 3f9a1c",
        "report": "longtail report study.yaml",
        "table": "longtail table study.yaml --rows variant --baseline cross_entropy -o table.tex",
        "ui": "longtail ui study.yaml",
        "export": "longtail export study.yaml everything -o model",
        "clean": "longtail clean study.yaml --dry-run",
    },
}


class CommandsByTask(TyperGroup):
    """Lists the commands under what the user is doing, and ends each one's help with its example."""

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        command = super().get_command(ctx, cmd_name)
        for examples in EXAMPLES_BY_TASK.values():
            if command and cmd_name in examples:
                command.epilog = f"Example: {examples[cmd_name]}"
        return command

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for task, examples in EXAMPLES_BY_TASK.items():
            with formatter.section(task):
                formatter.write_dl([(f"{name:8}", self.commands[name].help or "") for name in examples])
