import signal
import sys


def main() -> None:
    # As a container's first process we would ignore a SIGTERM that came during the imports.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    from steadytune_trainer.agent import server

    server.main()


if __name__ == "__main__":
    main()
