import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import wandb

from captioning.data import scenes
from captioning.training import loop, preparation, tracking
from tests.support import rows


@pytest.fixture(autouse=True)
def fresh_service():
    yield
    wandb.teardown()  # it reads the environment once


def read_back(folder):
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", folder]
    return [json.loads(line) for line in subprocess.check_output(command).splitlines()]


def history(folder):
    return [record["history"]["item"] for record in read_back(folder) if "history" in record]


def test_an_offline_run_reads_back(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "my-project")
    monkeypatch.setenv("WANDB_ENTITY", "my-team")
    outcome = cli("train", "hard", **tiny | {"wandb": "auto"}, wandb_images=True, out=tmp_path)
    (folder,) = tmp_path.glob("wandb/offline-run-*")
    assert f"wandb sync {folder}" in outcome.err

    records = read_back(folder)
    (run,) = (record["run"] for record in records if "run" in record)
    assert (run["project"], run["entity"]) == ("my-project", "my-team")
    assert run["config"]["update"]["estimator"] == "vimco"
    history = [record["history"]["item"] for record in records if "history" in record]
    for row in rows(tmp_path):
        assert any(all(x in logged.values() for x in row.values()) for logged in history), row
    keys = {key for logged in history for key in logged if not key.startswith("_")}
    assert keys >= {
        *("train/loss", "train/reinforce", "train/baseline", "train/advantage_std"),
        *("train/grad_variance", "attention/entropy", "val/loss", "val/cider", "test/cider"),
    }
    assert max(map(len, keys)) < 40 and run["config"]["update"]["arm"].startswith("hard-")
    shares = [logged["attention/soft_share"] for logged in history if "train/loss" in logged]
    assert shares == pytest.approx([1 - 8 / 9, 0, 0])  # at the 9th, 10th and 18th of 18 steps
    table = json.loads(max(folder.glob("files/media/table/val/captions*.json")).read_text())
    assert table["columns"] == ["image", "caption", "references"] and len(table["data"]) == 6
    assert table["data"][0][0] == "0033.png" and len(table["data"][0][2].splitlines()) == 5
    assert len([logged for logged in history if "attention/overlays.filenames" in logged]) == 2
    assert list(folder.glob("files/media/images/attention/overlays*.jpg"))


@pytest.mark.parametrize("more", [False, True])
def test_only_public_photographs_are_sent_unasked(cli, tiny, tmp_path, monkeypatch, more):
    monkeypatch.setattr(scenes, "SPLITS", {"train": 4, "val": 2, "test": 2})
    line = tiny | {"wandb": "offline", "epochs": 1, "data": "scenes", "cache": tmp_path / "cache"}
    outcome = cli("train", *["--more-data", tiny["data"]] * more, **line, out=tmp_path / "run")
    assert ("and no photographs" in outcome.err) == more
    assert bool(list(tmp_path.glob("run/wandb/**/*.jpg"))) != more
    logged = b"".join(x.read_bytes() for x in tmp_path.glob("run/wandb/**/*") if x.is_file())
    assert (b"to the left of" in logged) != more
    assert any("val/cider" in row for row in history(*tmp_path.glob("run/wandb/offline-run-*")))


def test_a_sweep_run_takes_the_agents_id(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    monkeypatch.setenv("WANDB_RUN_ID", "agent123")
    assert cli("train", "soft", **tiny | {"wandb": "offline", "epochs": 1}).code == 0
    assert list(tmp_path.glob("runs/*-agent123/wandb/offline-run-*-agent123"))


@pytest.mark.parametrize("broken", ["init", "Image"])
def test_a_failure_never_ends_a_run(cli, tiny, runs, tmp_path, monkeypatch, broken):
    def fail(*arguments, **options):
        raise RuntimeError("out of order")

    monkeypatch.setattr(wandb, broken, fail)
    outcome = cli("train", "soft", **tiny | {"wandb": "offline"}, wandb_images=True, out=tmp_path)
    assert outcome.code == 0 and outcome.err.count("W&B failed (out of order)") == 1
    assert rows(tmp_path) == rows(runs / "soft")


LOGIN = f"machine {{}} login user password {'0' * 40}"
SETTINGS = ".config/wandb/settings"


@pytest.mark.parametrize(
    ("home", "variables", "mode"),
    [
        ({}, {}, "offline"),
        ({".netrc": LOGIN.format("api.wandb.ai")}, {}, "online"),
        ({"_netrc": LOGIN.format("api.wandb.ai")}, {}, "online"),
        ({".netrc": LOGIN.format("127.0.0.1:9")}, {}, "offline"),
        (
            {
                ".netrc": LOGIN.format("127.0.0.1:9"),
                SETTINGS: "[default]\nbase_url = http://127.0.0.1:9",
            },
            {},
            "online",
        ),
        ({}, {"WANDB_API_KEY": "0" * 40}, "online"),
        ({}, {"WANDB_API_KEY": "0" * 40, "WANDB_MODE": "disabled"}, "off"),
        ({"wandb/settings": "[default]\nmode = offline"}, {"WANDB_API_KEY": "0" * 40}, "offline"),
        ({SETTINGS: "[default]\nmode = disabled"}, {"WANDB_API_KEY": "0" * 40}, "off"),
    ],
)
def test_the_mode_follows_wandbs_own_settings(monkeypatch, tmp_path, home, variables, mode):
    """Only settings are read here. No run is opened."""
    monkeypatch.chdir(tmp_path)
    for name, value in (variables | {"HOME": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    for name, text in home.items():
        (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o644)
    assert tracking.choose_mode("auto") == mode


def test_the_callers_run_is_left_alone(cli, tiny, tmp_path):
    with wandb.init(mode="offline", dir=tmp_path) as own:
        cli("train", "soft", **tiny | {"wandb": "offline", "epochs": 1}, out=tmp_path / "run")
        assert wandb.run is own
        own.log({"mine": 1})
    assert [row.get("mine") for row in history(Path(own.dir).parent)] == [1]
    assert history(*tmp_path.glob("run/wandb/offline-run-*"))


def test_a_resumed_offline_run_has_each_row_once(cli, tiny, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:  # it dies after a row is logged, and before a checkpoint
        rate = loop.learning_rate
        patch.setattr(
            loop, "learning_rate", lambda s, n, all: (n == 12 and sys.exit()) or rate(s, n, all)
        )
        with pytest.raises(SystemExit):
            cli("train", "soft", **tiny | {"wandb": "offline"}, out=tmp_path)
    outcome = cli("resume", tmp_path)
    first, second = sorted(tmp_path.glob("wandb/offline-run-*"))
    assert f"wandb sync {first} {second}" in outcome.err
    logged = history(first) + history(second)
    numbers = [row["_step"] for row in logged]
    assert numbers == sorted(set(numbers))
    steps = [row["step"] for row in logged if "overlays.filenames" not in row]
    assert steps == [row["step"] for row in rows(tmp_path)]


def test_finishing_gives_up_on_a_server_that_takes_no_data(tmp_path, monkeypatch, caplog):
    class Stalling(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            owner = {"name": "p", "entity": {"name": "e"}}
            run = {"id": "x", "name": "x", "displayName": "x", "project": owner}
            answer = {"upsertBucket": {"bucket": run}, "model": {"bucket": None}}
            answer["createRunFiles"] = {"runID": "x", "uploadHeaders": [], "files": []}
            self.send_response(200 if self.path == "/graphql" else 503)
            self.end_headers()
            self.wfile.write(json.dumps({"data": answer}).encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Stalling) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setattr(tracking, "FINISH_SECONDS", 0.5)
        run = tracking.WandbRun("online", tmp_path)
        run.log({"step": 1}, 0)
        run.close()
        server.shutdown()
    assert "upload took too long. To end it: wandb sync" in caplog.text


def test_the_project_follows_wandbs_settings_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "wandb").mkdir()
    (tmp_path / "wandb" / "settings").write_text("[default]\nproject = from-the-file")
    tracking.WandbRun("offline", tmp_path).close()
    (run,) = (x["run"] for x in read_back(*tmp_path.glob("wandb/offline-run-*")) if "run" in x)
    assert run["project"] == "from-the-file"


def test_a_logged_in_user_without_a_network_gets_an_offline_log(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    monkeypatch.setattr(tracking, "INIT_SECONDS", 2)
    run = tracking.WandbRun("auto", tmp_path, id="abc")
    run.log({"step": 7}, 0)
    run.close()
    assert "so this run is logged offline" in caplog.text
    assert [row["step"] for row in history(*tmp_path.glob("wandb/offline-run-*"))] == [7]


def test_a_sweep_ranks_a_run_by_the_epoch_that_it_kept(cli, tiny, tmp_path, monkeypatch):
    ciders = iter([10, 30, 20])
    monkeypatch.setattr(preparation, "summarise", lambda _: {"cider": next(ciders), "bleu4": 0})
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    monkeypatch.setenv("WANDB_RUN_ID", "agent123")
    with wandb.init(mode="offline", dir=tmp_path) as agents:
        line = tiny | {"wandb": "offline", "epochs": 3, "train_images": 4}
        assert cli("train", "soft", **line, out=tmp_path / "run").code == 0
        assert (agents.summary["val/cider"], agents.summary["best_epoch"]) == (30, 2)
