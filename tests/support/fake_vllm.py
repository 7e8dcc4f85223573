"""Takes `vllm serve`'s arguments and runs the timed server, with the faults of a process: FAKE_VLLM in a command."""

import argparse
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


def main():
    import timed_server

    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--port")
    parser.add_argument("--crash-above", type=int, default=1 << 30, help="die with more requests in flight")
    parser.add_argument("--die-saying", help="fail to start")
    parser.add_argument("--max-request-bytes", type=int, default=1 << 30, help="refuse larger requests")
    parser.add_argument("--never-ready", action="store_true")
    parser.add_argument("--freeze-at", type=int, help="stop dead at this request")
    parser.add_argument("--child", choices=["plain", "stubborn"], help="start one in a session of its own")
    parser.add_argument("--pids", type=Path, help="where to add this process's id, and its child's")
    args, others = parser.parse_known_args()
    print("arguments:", *others, "token:", os.environ.get("HF_TOKEN"), len(os.environ.get("HF_TOKEN", "")))
    print("GPU KV cache size: 123,456 tokens, Maximum concurrency for 2,048 tokens per request: 60.28x")
    pids = [os.getpid()]
    if args.child:
        code = STUBBORN if args.child == "stubborn" else "import time; time.sleep(120)"
        pids.append(subprocess.Popen([sys.executable, "-c", code], start_new_session=True).pid)
    if args.pids:
        with args.pids.open("a") as file:
            print(*pids, file=file)
    if args.die_saying:
        sys.exit(args.die_saying)
    if args.never_ready:
        time.sleep(120)

    def pick_fault(engine):
        if engine.requests == args.freeze_at:
            os.kill(os.getpid(), signal.SIGSTOP)
        if engine.in_flight > args.crash_above:
            print("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB")
            os.kill(os.getpid(), signal.SIGKILL)

    def route(connection, path, body, usual=timed_server.Connection.route):
        if len(body) > args.max_request_bytes:
            return connection.reply({"error": {"message": "that is over the model's limit"}}, "400 Bad Request")
        return usual(connection, path, body)

    timed_server.Engine.pick_fault, timed_server.Connection.route = pick_fault, route
    timing = ["--ttft-ms", "20", "--itl-ms", "10", "--prompt-tokens", "16"]
    sys.argv[1:] = ["--port", args.port, "--model", args.model, *timing]
    timed_server.main()


if __name__ == "__main__":
    main()
