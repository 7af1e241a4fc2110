"""`make demo`: runs demo.yaml on two local nodes, kills a worker midway, and compares the model's answers."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from steadytune.jobfile import read_job
from steadytune.store.logs import read_lines

HERE = Path(__file__).parent
JOB = HERE / "demo.yaml"
KILL_AFTER_STEP = 11
QUESTIONS = 4


def train(output: Path) -> None:
    command = [
        str(Path(sys.executable).with_name("steadytune")),
        "run",
        os.path.relpath(JOB),
        "--output",
        str(output),
    ]
    print(f"$ steadytune {' '.join(command[1:])}", flush=True)
    # Two nodes would need two GPUs, so the demo keeps to the CPU.
    with subprocess.Popen(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}) as run:
        signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the run, which saves first.
        while run.poll() is None and len(read_lines(output / "metrics.jsonl")) < KILL_AFTER_STEP:
            time.sleep(0.1)
        if run.poll() is None:
            starts = [event for event in read_lines(output / "events.jsonl") if event["type"] == "start"]
            pid = starts[-1]["details"]["workers"][1]["pid"]
            clear_bar = "\r\x1b[K" if sys.stdout.isatty() else ""
            print(f"{clear_bar}$ kill -9 {pid}  # the demo kills rank 1, in the second epoch", flush=True)
            os.kill(pid, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if run.returncode:
        sys.exit(run.returncode)


def compare(output: Path) -> None:
    print("\nQuestions that were not in the training data:", flush=True)
    import torch
    import transformers
    from peft import AutoPeftModelForCausalLM

    from steadytune_trainer.model import nf4

    nf4.kernels()  # Or PEFT imports bitsandbytes itself, which on some CPUs asks the hub for code and warns.
    transformers.logging.disable_progress_bar()
    model = AutoPeftModelForCausalLM.from_pretrained(output / "model", dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(output / "model", padding_side="left")
    rows = (HERE / read_job(JOB).data.eval).read_text().splitlines()[:QUESTIONS]
    questions = [json.loads(row)["messages"][:-1] for row in rows]
    inputs = tokenizer.apply_chat_template(
        questions, add_generation_prompt=True, padding=True, return_tensors="pt"
    )

    def answers() -> list[str]:
        generated = model.generate(**inputs, max_new_tokens=32, do_sample=False)
        texts = tokenizer.batch_decode(generated[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return [" ".join(text.split()) for text in texts]

    after = answers()
    with model.disable_adapter():
        before = answers()
    for question, old, new in zip(questions, before, after, strict=True):
        print(f"\n{question[-1]['content']}\n  before: {old}\n  after:  {new}")


if __name__ == "__main__":
    folder = Path("runs") / time.strftime("demo-%Y%m%d-%H%M%S")
    train(folder)
    compare(folder)
