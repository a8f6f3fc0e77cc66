import os
import signal
from functools import cache

# Tiny models gain nothing from threads, and tests that start processes would fight over the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")

import pytest

from grpo import Config, Trainer, tasks
from tests import tiny

PROMPTS = [{"prompt": text} for text in ("a", "Say hello.", "What is the colour of the sky?", "Count: 1, 2,", "Hm")]


def pytest_addoption(parser):
    parser.addoption("--simulate-gpu", action="store_true", help="with -m gpu, run those tests on a simulated card")


def pytest_configure(config):
    if config.getoption("simulate_gpu"):
        from tests.simulated import gpu, kernels

        gpu.install()
        kernels.install()


def pytest_collection_modifyitems(items):
    """The longest tests go first. At the end, one worker would run them while the other had nothing to do."""
    items.sort(key=lambda item: item.path.name != "test_simulated_gpu.py")


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c_interrupts():
    """A suite that is started in the background inherits an ignored SIGINT, for which some tests would wait forever."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _no_long_waits(monkeypatch):
    """A test whose rewards score nothing should fail, and not wait ten minutes for them."""
    sleep = tasks._sleep
    monkeypatch.setattr(
        tasks, "_sleep", lambda s, state: sleep(s, state) if s < 3 else pytest.fail("nothing is scored")
    )


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    @cache
    def folder(architecture="llama"):
        return tiny.save_model(tmp_path_factory.mktemp(architecture), architecture)

    return folder


@pytest.fixture
def make_trainer(model_folder, tmp_path):
    """A small trainer. Keywords go to the Trainer or its Config, whichever has them."""

    def make(rewards=tiny.low_ids, rows=PROMPTS, architecture="llama", out="run", **keywords):
        hooks = {
            key: keywords.pop(key)
            for key in list(keywords)
            if key.endswith(("_func", "sft_dataset", "on_step", "gates", "tools", "tasks"))
        }
        settings = {"max_steps": 2, "prompts_per_step": 2, "num_generations": 4, "max_completion_length": 6}
        settings |= {"learning_rate": 0.1, "optim": "sgd", "model": model_folder(architecture)}
        return Trainer(Config(output_dir=tmp_path / out, **settings | keywords), rows, rewards, **hooks)

    return make
