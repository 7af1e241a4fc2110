"""TRL's DPOTrainer on the pairs that our run trains on, in the same order. It takes its settings as JSON."""

import json
import sys

from datasets import Dataset
from trl import DPOConfig, DPOTrainer

from benchmarks.harness.turns import await_json
from benchmarks.peers import trl_sft


class OnOurTokens(DPOTrainer):
    def _prepare_dataset(self, dataset, *_):
        return dataset


def main(model, examples, method, options):
    loading, adapter = trl_sft.loading_and_adapter(method)
    arguments = trl_sft.arguments_of(DPOConfig, options | {"model_init_kwargs": loading})
    rows = Dataset.from_list(await_json(examples))
    OnOurTokens(
        model, args=arguments, train_dataset=rows, peft_config=adapter, callbacks=[trl_sft.InTurn()]
    ).train()


trl_sft.turns.wait(0)
main(**json.loads(sys.argv[1]))
