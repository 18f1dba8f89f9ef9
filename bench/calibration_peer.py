"""llm-compressor's GPTQ for int4, run by `bench.calibration` in an interpreter that has it.

Arguments: the model, a JSON file of samples' token ids, the output folder, the observer, and the
dtype to compute in. The last line printed is the CPU seconds taken, loading and saving included.
"""

import json
import sys
import time
from pathlib import Path

from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM


def main(source: str, samples: str, out: str, observer: str, dtype: str) -> None:
    rows, started = json.loads(Path(samples).read_bytes()), time.process_time()
    model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    weights = QuantizationArgs(num_bits=4, strategy="group", group_size=64, observer=observer)
    groups = {"group_0": QuantizationScheme(targets=["Linear"], weights=weights)}
    masks = [[1] * len(row) for row in rows]
    oneshot(
        model=model,
        dataset=Dataset.from_dict({"input_ids": rows, "attention_mask": masks}),
        recipe=GPTQModifier(config_groups=groups, ignore=["lm_head"]),
        num_calibration_samples=len(rows),
        max_seq_length=max(map(len, rows)),
        output_dir=out,
    )
    print(time.process_time() - started)


if __name__ == "__main__":
    main(*sys.argv[1:])
