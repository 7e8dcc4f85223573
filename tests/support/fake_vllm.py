"""Takes `vllm serve`'s arguments and runs the timed server, with the faults of a process: FAKE_VLLM in a command."""

import argparse
import itertools
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

FAKE_VLLM = shlex.join([sys.executable, __file__])
# Short enough that a level takes about a second.
QUICK = {"input_tokens": 16, "output_tokens": 8, "duration_s": 0.3, "warmup_s": 0.1}
STUBBORN = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(120)"
SGLANG_LOG = """\
[2026-12-01 10:00:00] server_args={'model_path': 'm', 'load_format': 'auto', 'dtype': 'auto', 'quantization': None, \
'kv_cache_dtype': 'fp8_e4m3', 'mem_fraction_static': 0.85, 'tp_size': 2, 'pp_size': 1, 'attn_dp_size': 1, \
'dp_size': 1, 'api_key': 'sk-NeverToBeSeen', 'attention_backend': 'fa3', 'decode_attention_backend': None, \
'speculative_algorithm': None, 'disable_radix_cache': False, 'enable_dp_attention': False}
[2026-12-01 10:00:30 TP0] Load weight end. elapsed=9.10 s, type=Qwen3ForCausalLM, quant=fp8, fmt=e4m3, avail mem=60 GB
[2026-12-01 10:01:00 TP0] max_total_num_tokens=654321, chunked_prefill_size=8192, max_prefill_tokens=16384, \
max_running_requests=4096, context_len=8192, available_gpu_mem=9.50 GB"""


def main():
    import timed_server

    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--model-path", help="SGLang's, whose log and pages it then gives")
    parser.add_argument("--root", help="the model that it really serves")
    parser.add_argument("--port")
    parser.add_argument("--crash-above", type=int, default=1 << 30, help="die with more requests in flight")
    parser.add_argument("--die-saying", help="fail to start")
    parser.add_argument("--max-request-bytes", type=int, default=1 << 30, help="refuse larger requests")
    parser.add_argument("--never-ready", action="store_true")
    parser.add_argument("--freeze-at", type=int, help="stop dead at this request")
    parser.add_argument("--child", choices=["plain", "stubborn"], help="start one in a session of its own")
    parser.add_argument("--pids", type=Path, help="where to add this process's id, and its child's")
    parser.add_argument("--seats", type=json.loads, help="by --max-num-batched-tokens, 'default' and 'other'")
    args, others = parser.parse_known_args()
    print("arguments:", *others, "token:", os.environ.get("HF_TOKEN"), len(os.environ.get("HF_TOKEN", "")))
    vllm_log = "GPU KV cache size: 123,456 tokens, Maximum concurrency for 2,048 tokens per request: 60.28x"
    print(SGLANG_LOG if args.model_path else vllm_log)
    print("HF_HOME:", os.environ.get("HF_HOME"))
    args.model = args.model_path or args.model
    pids = [os.getpid()]
    if args.child:
        code = STUBBORN if args.child == "stubborn" else "import time; time.sleep(120)"
        pids.append(subprocess.Popen([sys.executable, "-c", code], start_new_session=True).pid)
    if args.pids:
        with args.pids.open("a") as file:
            print(*pids, file=file)
    if args.seats:  # past them tokens come slowly. With 0 it fails to start, and below 0 it crashes.
        tokens = dict(itertools.pairwise(others)).get("--max-num-batched-tokens", "default")
        args.seats = args.seats.get(tokens, args.seats["other"]) or sys.exit("torch.OutOfMemoryError")
    if args.die_saying:
        sys.exit(args.die_saying)
    if args.never_ready:
        time.sleep(120)

    def pick_fault(engine):
        if args.seats:
            engine.args.itl_ms = 10 if engine.in_flight <= abs(args.seats) else 60
            args.crash_above = -args.seats if args.seats < 0 else args.crash_above
        if engine.requests == args.freeze_at:
            os.kill(os.getpid(), signal.SIGSTOP)
        if engine.in_flight > args.crash_above:
            print("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB")
            os.kill(os.getpid(), signal.SIGKILL)

    def route(connection, path, body, usual=timed_server.Connection.route):
        if len(body) > args.max_request_bytes:
            return connection.reply({"error": {"message": "that is over the model's limit"}}, "400 Bad Request")
        if path == "/v1/models" and args.root:
            return connection.reply({"data": [{"id": args.model, "root": args.root}]})
        if path == "/server_info" and args.model_path:
            return connection.reply({"api_key": "sk-NeverToBeSeen", "version": "1.0.1"})
        return usual(connection, path, body)

    timed_server.Engine.pick_fault, timed_server.Connection.route = pick_fault, route
    timing = ["--ttft-ms", "20", "--itl-ms", "10", "--prompt-tokens", "16"]
    sys.argv[1:] = ["--port", args.port, "--model", args.model, *timing]
    timed_server.main()


if __name__ == "__main__":
    main()
