"""What a person types, and what they are told."""

import os
import re
from types import SimpleNamespace

import pytest

from bert_recipe import PretrainConfig, UserError, settings
from bert_recipe.cli.main import COMMANDS, run_command
from tests import processes, synthetic
from tests.training import runs

_ONEDNN = "TF_ENABLE_ONEDNN_OPTS"


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    return runs.toy_run(tmp_path_factory.mktemp("inputs"))


def parsed(*argv):
    return SimpleNamespace(**PretrainConfig.from_flags(argv).flat())


@pytest.mark.slow
def test_the_demo_learns_on_two_ranks_in_fp16(tmp_path, monkeypatch):
    monkeypatch.delenv(_ONEDNN, raising=False)
    flags = "--use_fp16", "--init_loss_scale=65536", "--num_train_steps=100"
    output = processes.run(processes.REPO / "run_pretraining.py", *flags, ranks=2, cwd=tmp_path).stdout
    (folder,) = tmp_path.glob("results/demo-*")
    losses = runs.logged(folder, "avg_loss_step")
    assert losses[-1] < losses[0] - 0.5
    assert output.count("This is a demo") == 1
    assert len(output.splitlines()) < 25, output
    assert "oneDNN" not in output


@pytest.mark.parametrize(
    ("flag", "chosen", "expected"),
    [("--use_xla", {}, "0"), ("--nouse_xla", {}, None), ("--use_xla", {_ONEDNN: "1"}, "1")],
)
def test_onednn_is_turned_off_only_where_it_is_unused_and_unasked(monkeypatch, flag, chosen, expected):
    monkeypatch.setattr(os, "environ", dict(chosen))
    monkeypatch.setitem(COMMANDS, "pretrain", COMMANDS["pretrain"]._replace(run=lambda _: None))
    run_command("pretrain", [flag])
    assert os.environ.get(_ONEDNN) == expected


def test_help_needs_no_tensorflow():
    script = (
        "import sys; from bert_recipe.cli.main import *\n"
        "for name in COMMANDS: run_command(name, ['--help'])\n"
        "assert 'tensorflow' not in sys.modules"
    )
    assert processes.run("-c", script).stdout.count("\nExample:\n") == len(COMMANDS)


def test_a_mistake_is_one_line_without_a_traceback():
    result = processes.run("run_pretraining.py", "--use_fp61", check=False)
    assert (result.returncode, result.stdout) == (
        1,
        "error: Unknown flag --use_fp61. Did you mean --use_fp16?\n",
    )


def test_horovodrun_adds_no_traceback_to_a_mistake():
    result = processes.run("run_pretraining.py", "--use_fp61", ranks=2, check=False)
    assert result.returncode == 1
    assert "error: Unknown flag --use_fp61." in result.stdout
    assert "Traceback" not in result.stdout


@pytest.mark.parametrize(("warmup", "warns"), [(1, False), (2, True)])
def test_a_warm_up_longer_than_the_run_gets_a_warning(flags, tmp_path, caplog, warmup, warns):
    caplog.set_level("INFO", "bert_recipe")
    runs.pretrain(tmp_path, **flags | {"num_train_steps": 1, "num_warmup_steps": warmup}, dry_run=True)
    assert f"1 update, {warmup} of warm-up" in caplog.text
    assert ("ends before its warm-up" in caplog.text) == warns


def test_without_horovod_one_process_works_and_a_launcher_is_refused(flags, tmp_path):
    script = (
        "import os, sys; sys.modules['horovod'] = None\n"
        "from bert_recipe.cli.main import *\n"
        "run_command('pretrain', sys.argv[1:])\n"
        "os.environ.update(OMPI_COMM_WORLD_RANK='0', OMPI_COMM_WORLD_SIZE='2')\n"
        "launch('pretrain')"
    )
    result = processes.run("-c", script, *runs.as_argv(tmp_path, **flags), check=False)
    assert runs.saved_steps(tmp_path) == [10]
    assert result.returncode == 1
    assert re.search(r"error: Horovod does not load .* Run: bert-recipe install-horovod\n$", result.stdout)


@pytest.mark.parametrize("text", ["65536", "6.5536e4", "2**16"])
def test_forms_of_the_loss_scale(text):
    assert parsed(f"--init_loss_scale={text}").init_loss_scale == 65536


def test_the_originals_spellings(caplog):
    flags = parsed(
        "--amp", "--nouse_xla", "--do_train=True", "--optimizer_type", "LAMB", "--iterations_per_loop=9"
    )
    assert (flags.use_fp16, flags.use_xla, flags.do_train, flags.optimizer_type) == (
        True,
        False,
        True,
        "lamb",
    )
    assert not parsed("--use_fp16", "--noamp").use_fp16
    assert "--iterations_per_loop has no meaning here" in caplog.text


def test_a_flagfile_saved_on_windows(tmp_path):
    (tmp_path / "inner.flags").write_text("--seed=3")
    text = "# comment\r\n--output_dir=é b\r\n\r\n--flagfile=inner.flags\r\n--train_batch_size=4\r\n"
    (tmp_path / "outer.flags").write_bytes(text.encode("utf-8-sig"))
    flags = parsed(f"--flagfile={tmp_path}/outer.flags", "--train_batch_size=5")
    assert (flags.output_dir, flags.seed, flags.train_batch_size) == ("é b", 3, 5)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_path_may_start_at_the_home_folder(command, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    config = COMMANDS[command].config
    names = [one.name for one in settings.walk(config)]
    paths = [name for name in names if re.search("_(file|dir|path)$|^(init_)?checkpoint$|^text$", name)]
    assert set(config.parse_flags([f"--{name}=~/a" for name in paths]).values()) <= {
        "/home/me/a",
        ("/home/me/a",),
    }


def test_a_comma_separates_paths_unless_it_is_part_of_one(tmp_path):
    (tmp_path / "a, b").mkdir()
    assert parsed(f"--input_files_dir={tmp_path}/a, b").input_files_dir == (f"{tmp_path}/a, b",)
    assert parsed(f"--input_files_dir={tmp_path}/a, c").input_files_dir == (f"{tmp_path}/a", "c")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizer_type": "sgd"}, "--optimizer_type=sgd: the choices are lamb, adam"),
        ({"init_loss_scale": "__import__('os')"}, "expected a positive number"),
        ({"learning_rate": "nan"}, "finite"),
        ({"train_batch_size": 0}, "--train_batch_size=0"),
        ({"use_fp16": True, "manual_fp16": True}, "--use_fp16 and --manual_fp16 exclude each other"),
        ({"allreduce_dtype": "int8"}, "float16, bfloat16, float32, float64"),
        ({"allreduce_dtype": "float16"}, "needs Horovod"),
        ({"global_batch_size": 10**9}, "limit|at most"),
        (
            {"global_batch_size": 8, "num_accumulation_steps": 2},
            "accumulation of 4, but --num_accumulation_steps=2",
        ),
        ({"do_eval": True}, "--do_eval needs held-out data"),
        ({"do_train": False}, "nothing to do"),
        ({"bert_config_file": None}, "Pass --bert_config_file"),
        ({"bert_config_file": "absent.json"}, "Cannot read absent.json"),
        ({"input_files_dir": None}, "Pass --input_files_dir"),
        ({"input_files_dir": "absent/*.tfrecord"}, r"No record files found at absent/\*.tfrecord"),
        (
            {"max_seq_length": 128},
            "part-0.tfrecord, record 1: it has max_seq_length 32, but --max_seq_length=128",
        ),
        ({"dynamic_masking": True}, "pass --vocab_file"),
        ({"dllog_path": "s3://bucket/log.json"}, "must be local"),
        ({"output_dir": "/dev/null/run"}, "Cannot write to --output_dir=/dev/null/run"),
    ],
)
def test_refusals_name_the_cause(flags, tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        run_command("pretrain", runs.as_argv(**{"output_dir": tmp_path} | flags | change))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"vocab_size": 20}, r"ids hold \d+, but the model's vocab_size is 20"),
        ({"type_vocab_size": 1}, "segment_ids hold 1, but the model's type_vocab_size is 1"),
        ({"max_position_embeddings": 16}, "32 tokens, but the model's max_position_embeddings is 16"),
    ],
)
def test_records_that_do_not_fit_the_model_are_refused_before_the_first_step(flags, tmp_path, model, message):
    config = synthetic.write_config(tmp_path / "config.json", **model)
    with pytest.raises(UserError, match=rf"part-\d.tfrecord, record \d+: .*{message}"):
        runs.pretrain(tmp_path / "run", **flags | {"bert_config_file": config}, dry_run=True)
