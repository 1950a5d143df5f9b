"""Checks TensorFlow, the GPUs and Horovod, runs an allreduce on 2 ranks, and says how to mend each problem.

The exit status is 1 if there is a problem.
"""

from bert_recipe.cli.flags import Flags
from bert_recipe.errors import UserError

EXAMPLE = "bert-recipe doctor"


def define(flags: Flags) -> None:
    flags.group("Checks")
    flags.boolean("allreduce", True, "Start 2 ranks on this machine over each of Gloo and MPI that is built.")
    flags.boolean("require_gpu", False, "Count it as a problem if TensorFlow finds no GPU.")


def run(flags: Flags) -> None:
    from bert_recipe.distributed.diagnosis import examine

    problems = []
    for finding in examine(allreduce=flags.allreduce, require_gpu=flags.require_gpu):
        lines = finding.text.splitlines() + ([f"To mend it: {finding.remedy}"] if finding.remedy else [])
        heading = f"{'PROBLEM' if finding.remedy else 'ok':<9}{finding.subject:<16}"
        print(heading + f"\n{'':<{len(heading)}}".join(lines), flush=True)
        if finding.remedy:
            problems.append(finding.subject)
    if problems:
        raise UserError(f"Found a problem with: {', '.join(problems)}.")
