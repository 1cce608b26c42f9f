from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ps import MeshError, SettingsError
from spark_jobs.cli import main
from spark_jobs.job.file import TABLES, parse_job
from spark_jobs.job.settings import make_trainer
from tests.support.spark import ROOT

JOB = (ROOT / "examples/fashion_mnist.toml").read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(encoding):
    windows = JOB.replace("\n", "\r\n").encode(encoding)
    assert parse_job(windows, "job") == parse_job(JOB.encode(), "job")


@pytest.mark.parametrize("path", [r"C:\Users\rows", r"data\train"])
def test_backslashes_are_never_misread(path):
    with pytest.raises(SettingsError, match="forward slashes"):
        parse_job(f'[data]\ntrain = "{path}"'.encode(), "job")


@pytest.mark.parametrize("part", ["a.", '"a" . ', "'.'."])
def test_a_key_of_thousands_of_parts_is_refused(part):
    with pytest.raises(SettingsError, match="line 2, has a key of over 32"):
        parse_job(f"[train]\n{part * 16_000}a = 1".encode(), "job")
    assert len(parse_job(f"model.a = {[0.5] * 16_000}".encode(), "job")["model"]["a"]) == 16_000


def test_step_timeout_is_a_setting_of_the_mesh():
    trainer = make_trainer(parse_job(JOB.encode(), "job", ["mesh.step_timeout=90"]))
    assert trainer._spec.mesh.step_timeout == 90
    with pytest.raises(SettingsError, match="step_timeout must be a number above 0"):
        make_trainer(parse_job(JOB.encode(), "job", ["mesh.step_timeout=0"]))


def test_overrides():
    overrides = ["train.epochs=5", "train.run_dir=s3://a/b?c=d", "model.sizes=[1, 2]"]
    tables = parse_job(JOB.encode(), "job", overrides)
    assert (tables["train"]["epochs"], tables["train"]["run_dir"]) == (5, "s3://a/b?c=d")
    assert tables["model"] == {"name": "mlp", "sizes": [1, 2]}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("epochs=3", "--set takes table.key=value"),
        ("trian.epochs=3", "unknown table 'trian'; did you mean 'train'"),
        ("train.epoch=3", "did you mean 'epochs'"),
        ("train.workers=3", r"workers belongs under \[mesh\]"),
        ("mesh.worker=3", "did you mean 'workers'"),
        ("model.name=mpl", "did you mean 'mlp'"),
        ("model.size=[1]", "did you mean 'sizes'"),
        ("model.name=nowhere:build", "cannot import nowhere:build"),
        ("optimizer.name=adamw", "did you mean 'AdamW'"),
        ("optimizer.weightdecay=0.1", "did you mean 'weight_decay'"),
        ("optimizer.lr=-1", "Invalid learning rate"),
        ("scheduler.name=StepLR", "step_size"),
        ("data.format=cvs", "did you mean 'csv'"),
        ("data.options.seperator=;", "unknown reader option 'seperator'; did you mean 'sep'"),
        ("data.options.nullvalues=NA", "did you mean 'nullValue'"),
        ("data.options.nullValue=['NA', '-']", "takes one string"),
        ("data.options.mode=drop", "unknown mode 'drop'"),
        ("data.sep=;", r"sep belongs under \[data.options\]"),
        ("train.callbacks=[{name='tensorboard'}]", "did you mean 'TensorBoard'"),
        ("train.callbacks=[{name='TensorBoard', logdir='a'}]", "did you mean 'log_dir'"),
        ("train.callbacks=['TensorBoard']", "missing 1 required .* 'log_dir'"),
        ('train.callbacks=[{name="TensorBoard", log_dir="a\\tb"}]', "forward slashes"),
        ("train.callbacks=['print']", "package.module:function"),
    ],
)
def test_mistakes_are_named(override, message):
    with pytest.raises(SettingsError, match=message):
        make_trainer(parse_job(JOB.encode(), "job", [override]))


def test_callbacks_are_tables_or_functions(tmp_path, capsys):
    callbacks = f"[{{name='TensorBoard', log_dir='{tmp_path}'}}, 'builtins:print']"
    trainer = make_trainer(parse_job(JOB.encode(), "job", [f"train.callbacks={callbacks}"]))
    for callback in trainer._callbacks:
        callback({"step": 1})
    assert list(tmp_path.glob("events.*"))
    assert capsys.readouterr().out == "{'step': 1}\n"


def test_a_missing_file_is_status_2(capsys, tmp_path):
    with pytest.raises(SystemExit, match="2"):
        main(["train", str(tmp_path / "absent.toml")])
    assert "cannot read the job file" in capsys.readouterr().err


@given(st.binary(max_size=40), st.integers(0, len(JOB)), st.integers(0, 20))
def test_any_bytes_give_tables_or_our_error(noise, start, length):
    with suppress(SettingsError):
        tables = parse_job(JOB[:start].encode() + noise + JOB[start + length :].encode(), "job")
        assert set(tables) <= set(TABLES)


KEYS = [f"{t}.{k}" for t, table in parse_job(JOB.encode(), "job").items() for k in table]
KEYS += [
    "train.callbacks",
    "train.seed",
    "train.resume",
    "data.features",
    "data.weight",
    "data.label",
    "data.format",
    "data.options",
    "data.options.mode",
    "mesh.tls",
]
VALUES = [
    "-1",
    "0",
    "nan",
    "true",
    "''",
    "':'",
    "'a:b'",
    "[]",
    "[[]]",
    "[1]",
    "{a=1}",
    "2020-01-01",
]


@given(st.sampled_from(KEYS), st.sampled_from(VALUES))
def test_any_value_gives_a_trainer_or_our_error(key, value):
    with suppress(MeshError):
        assert make_trainer(parse_job(JOB.encode(), "job", [f"{key}={value}"])).fit
