"""Downloads are kept, and results go nowhere."""

import importlib.util
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from crosstrain.launch import overlay
from crosstrain.launch.settings import Settings

DOWNLOAD = """
    import os, sys
    folder = os.path.expanduser(sys.argv[1])
    os.makedirs(folder, exist_ok=True)
    open("partial", "w").write("weights")
    os.replace("partial", folder + "/model")
    print(open(folder + "/model").read())
"""


@pytest.fixture
def server():
    """Stands in for a hub or a tracker, and lists the requests that reach it."""

    class Handler(BaseHTTPRequestHandler):
        def parse_request(self):
            listener.requests.append(self.raw_requestline)
            return super().parse_request()

    with HTTPServer(("127.0.0.1", 0), Handler) as listener:
        listener.requests, listener.url = [], f"http://127.0.0.1:{listener.server_port}"
        threading.Thread(target=listener.serve_forever, args=[0.01]).start()
        yield listener
        listener.shutdown()


def needs(library: str) -> pytest.MarkDecorator:
    return pytest.mark.skipif(not importlib.util.find_spec(library), reason=f"needs {library}")


def test_default_cache_passes_through(world):
    made = ("home/.cache/torch", "home/.cache/torch/hub", "home/.cache/torch/hub/model")
    assert world.rehearse(DOWNLOAD, "~/.cache/torch/hub", changes=made).output == "weights\n"


def test_cache_named_by_a_variable_passes_through(world):
    world.environment["HF_HOME"] = "../elsewhere/hf"
    made = ("elsewhere/hf", "elsewhere/hf/hub", "elsewhere/hf/hub/model")
    program = DOWNLOAD + "    open('outside/hf/token', 'w')"
    outcome = world.rehearse(program, "outside/hf/hub", changes=made)
    assert (outcome.status, outcome.output) == (0, "weights\n")


def test_cache_folder_outlives_the_rehearsal_that_made_it_while_another_uses_it(tmp_path):
    first, second = (Settings(True, "cuda", True, 1, tempfile.mkdtemp(dir=tmp_path)) for _ in range(2))
    for settings in first, second:
        overlay.confined(["true"], settings, {"HOME": str(tmp_path)})
    overlay.remove_scratch(first.scratch)
    assert (tmp_path / ".cache/torch").is_dir()
    overlay.remove_scratch(second.scratch)


def test_project_inside_a_cache_is_protected(world):
    world.environment["TORCH_HOME"] = str(world.project.parent)
    assert world.rehearse(DOWNLOAD, "data").output == "weights\n"


@pytest.mark.parametrize("tier", ["bare"])
def test_trackers_are_told_to_stay_offline(world):
    world.environment["WANDB_MODE"] = "online"
    program = "import os; print(*map(os.getenv, ['WANDB_MODE', 'NEPTUNE_MODE', 'CLEARML_OFFLINE_MODE']))"
    assert world.rehearse(program).output == "offline offline 1\n"


@needs("huggingface_hub")
@pytest.mark.parametrize("tier", ["bare"])
def test_nothing_is_pushed_to_the_hub(world, server):
    world.environment["HF_ENDPOINT"] = server.url
    outcome = world.rehearse("""
        from huggingface_hub import HfApi, create_repo, upload_folder
        print(create_repo("me/model").repo_id)
        commit = upload_folder(repo_id="me/model", folder_path="checkpoints", run_as_future=True)
        print(commit.result().repo_url.repo_id)
        HfApi().upload_file(path_or_fileobj="notes.txt", path_in_repo="notes.txt", repo_id="me/model")
        HfApi().delete_repo("me/model")
    """)
    assert (outcome.status, outcome.output, server.requests) == (0, "me/model\nme/model\n", []), outcome.errors
    assert "nothing was pushed to the Hugging Face hub" in outcome.said("not_simulated")


@needs("transformers")
@pytest.mark.parametrize("tier", ["landlock"])
def test_transformers_saves_loads_and_pushes_nothing(world, server):
    world.environment["HF_ENDPOINT"] = server.url
    outcome = world.rehearse("""
        from transformers import BertConfig, BertModel, Trainer, TrainingArguments
        model = BertModel(BertConfig(vocab_size=4, hidden_size=4, num_hidden_layers=1, num_attention_heads=1))
        model.push_to_hub("me/model")
        Trainer(model, TrainingArguments("checkpoints", push_to_hub=True, report_to="none")).push_to_hub()
        print(BertModel.from_pretrained("checkpoints").pooler.dense.weight.equal(model.pooler.dense.weight))
    """)
    assert outcome.output.endswith("True\n"), outcome.errors
    assert all(request.startswith((b"GET", b"HEAD")) for request in server.requests)


@needs("wandb")
@pytest.mark.parametrize("tier", ["kernel", "landlock"])
def test_wandb_stays_offline(world, server):
    world.environment["WANDB_BASE_URL"] = server.url
    outcome = world.rehearse("""
        import wandb
        wandb.login()
        with wandb.init(project="p", mode="online", dir="logs") as run:
            run.log({"loss": 1})
            print(run.offline)
    """)
    assert (outcome.output, outcome.said("inconclusive"), server.requests) == ("True\n", "", []), outcome.errors


@needs("mlflow")
@pytest.mark.parametrize("tier", ["kernel", "landlock"])
def test_mlflow_stays_offline(world, server):
    outcome = world.rehearse(f"""
        import mlflow
        mlflow.set_tracking_uri("{server.url}")
        mlflow.set_experiment("e")
        with mlflow.start_run() as run:
            mlflow.log_metric("loss", 1)
            mlflow.log_artifact("notes.txt")
        print(mlflow.get_run(run.info.run_id).data.metrics)
    """)
    assert (outcome.output, server.requests) == ("{'loss': 1.0}\n", []), outcome.errors
