"""`make demo`: runs demo.yaml on two local nodes, kills a worker midway, and compares the model's answers.

Without a hub, it does the same with a tiny model that it builds.
"""

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import yaml

from steadytune import Run
from steadytune.errors import BadInput
from steadytune.spec.jobfile import read_job
from steadytune.text import printable
from steadytune_trainer.cli.activity import Activity
from steadytune_trainer.hub.errors import Unavailable
from steadytune_trainer.hub.retries import PATIENCE_VARIABLE
from steadytune_trainer.model.base import source

HERE = Path(__file__).parent
JOB = HERE / "demo.yaml"
HUB_PATIENCE_SECONDS = 20
QUESTIONS = 4


def choose_job(spare: Path) -> tuple[Path, Path]:
    """The job's file, and its base model's folder."""
    os.environ.setdefault(PATIENCE_VARIABLE, str(HUB_PATIENCE_SECONDS))
    model = read_job(JOB).model
    try:
        with Activity() as activity:
            return JOB, source.fetch(model, HERE, None, on_progress=activity.tell)[0]
    except (BadInput, Unavailable) as error:
        print(
            f"No hub supplies {model.name}, so the demo builds a tiny model instead.\n  {error}", flush=True
        )
    print("That model will learn the help desk's manner, but few of its facts.", flush=True)
    build_tiny_model(spare / "base")
    return write_tiny_job(spare), spare / "base"


def build_tiny_model(folder: Path) -> None:
    """Random weights, and a vocabulary that is learnt from the training data."""
    import transformers

    rows = (HERE / read_job(JOB).data.train).read_text().splitlines()
    texts = [message["content"] for row in rows for message in json.loads(row)["messages"]]
    tokenizer = transformers.GPT2Tokenizer().train_new_from_iterator(texts, 1000, show_progress=False)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.chat_template = (
        "{% for each in messages %}{{ each.role }}:\n{{ each.content + eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant:\n{% endif %}"
    )
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), bos_token_id=None, eos_token_id=tokenizer.eos_token_id, **sizes
    )
    transformers.logging.disable_progress_bar()
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def write_tiny_job(folder: Path) -> Path:
    """That model knows nothing yet, so all its weights are trained, and for longer."""
    job = yaml.safe_load(JOB.read_text())
    spec = job["spec"]
    del spec["lora"]
    spec["model"] = {"name": "base"}
    spec["data"] = {field: str((HERE / path).resolve()) for field, path in spec["data"].items()}
    spec["training"] |= {"epochs": 10, "learningRate": 1e-2}
    spec["checkpoint"] = {"everySteps": 20}
    (path := folder / "demo.yaml").write_text(yaml.safe_dump(job))
    return path


def train(job: Path, output: Path) -> None:
    kill_after_step = 2 * read_job(job).checkpoint.every_steps + 1
    command = [
        str(Path(sys.executable).with_name("steadytune")),
        "run",
        os.path.relpath(job),
        "--output",
        str(output),
    ]
    print(f"$ steadytune {' '.join(command[1:])}", flush=True)
    # Two nodes would need two GPUs, so the demo keeps to the CPU.
    with subprocess.Popen(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}) as run:
        signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the run, which saves first.
        while run.poll() is None and len(Run(output).metrics) < kill_after_step:
            time.sleep(0.1)
        if run.poll() is None:
            starts = [event for event in Run(output).events if event["type"] == "start"]
            pid = starts[-1]["details"]["workers"][1]["pid"]
            clear_bar = "\r\x1b[K" if sys.stdout.isatty() else ""
            print(f"{clear_bar}$ kill -9 {pid}  # the demo kills rank 1 midway", flush=True)
            os.kill(pid, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if run.returncode:
        sys.exit(run.returncode)


def compare(base: Path, output: Path) -> None:
    print("\nQuestions that were not in the training data:", flush=True)
    import torch
    import transformers
    from peft import PeftModel

    from steadytune_trainer.model.kernels import nf4

    nf4.kernels()  # Or PEFT imports bitsandbytes itself, which on some CPUs asks the hub for code and warns.
    transformers.logging.disable_progress_bar()
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(output / "model", padding_side="left")
    rows = (HERE / read_job(JOB).data.eval).read_text().splitlines()[:QUESTIONS]
    questions = [json.loads(row)["messages"][:-1] for row in rows]
    inputs = tokenizer.apply_chat_template(
        questions, add_generation_prompt=True, padding=True, return_tensors="pt"
    )

    def answers(model: torch.nn.Module) -> list[str]:
        generated = model.generate(**inputs, max_new_tokens=32, do_sample=False)
        texts = tokenizer.batch_decode(generated[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return [printable(" ".join(text.split())) for text in texts]

    before = answers(model := load(base))
    is_adapter = (output / "model/adapter_config.json").exists()
    after = answers(
        PeftModel.from_pretrained(model, output / "model") if is_adapter else load(output / "model")
    )
    for question, old, new in zip(questions, before, after, strict=True):
        print(f"\n{question[-1]['content']}\n  before: {old}\n  after:  {new}")


if __name__ == "__main__":
    folder = Path("runs") / time.strftime("demo-%Y%m%d-%H%M%S")
    job, base = choose_job(folder.with_name(f"{folder.name}-tiny"))
    train(job, folder)
    compare(base, folder)
