"""Generates with vLLM on a CPU. Its arguments are PROMPTS, TOKENS and OPTIONS, all in JSON."""

import json
import sys

if __name__ == "__main__":
    from vllm import LLM, SamplingParams

    prompts, count, options = map(json.loads, sys.argv[1:])
    engine = LLM(
        dtype="float32",
        enforce_eager=True,
        compilation_config={"custom_ops": ["none"]},  # torch in place of native operations
        max_model_len=32,
        max_num_batched_tokens=32,
        max_num_seqs=2,
        kv_cache_memory_bytes=1 << 26,
        worker_extension_cls="tests.engines.vllm.worker.Extension",
        **{"skip_tokenizer_init": True} | options,
    )
    greedy = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
    answers = engine.generate([{"prompt_token_ids": ids} for ids in prompts], greedy)
    tokens = [list(answer.outputs[0].token_ids) for answer in answers]
    print("RESULT", json.dumps({"tokens": tokens, "ranks": engine.collective_rpc("describe")}))
