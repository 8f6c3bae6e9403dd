"""`python -m sandbox up DIR [COMPONENT ...]` and `python -m sandbox down DIR`."""

import argparse
import signal
import sys

from sandbox import COMPONENTS, Sandbox, SandboxError


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m sandbox")
    actions = parser.add_subparsers(dest="action", required=True)
    up = actions.add_parser("up", help="start servers, leave them running, write DIR/broker.toml")
    up.add_argument("dir")
    up.add_argument(
        "components",
        nargs="*",
        help=f"any of {', '.join(COMPONENTS)}; default: all but slurm-system and strict",
    )
    actions.add_parser("down", help="stop them and keep their state").add_argument("dir")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # SIGTERM then undoes a partial start.
    try:
        if args.action == "up":
            box = Sandbox(args.dir, detached=True).start(*args.components)
            sys.stdout.write(f"{box.write_config()}\n")
        else:
            Sandbox.attach(args.dir).stop()
    except SandboxError as error:
        sys.exit(f"sandbox: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
