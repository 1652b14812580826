"""The entry point: finds the command and runs it. Whatever goes wrong becomes one message and an exit status."""

import gc
import os
import signal
import sys
import threading

from hpc_tensor.cli.standard_output import buffer_standard_output
from hpc_tensor.driver.stopping import listening

_UNWINDING_SECONDS = 4.0


class _CtrlC:
    """Unwinds as usual, so that unfinished files are removed; but a library may swallow or garble the exception."""

    pressed = False

    def __call__(self, *_: object) -> None:
        self.pressed = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        sys.unraisablehook = lambda _: None
        last_resort = threading.Timer(_UNWINDING_SECONDS, os._exit, [128 + signal.SIGINT])
        last_resort.daemon = True
        last_resort.start()
        raise KeyboardInterrupt


def main() -> None:
    gc.set_threshold(1_000_000)  # imports make many objects and no garbage
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # our own threads do the work
    signal.signal(signal.SIGINT, ctrl_c := _CtrlC())
    arguments = sys.argv[1:] or ["--help"]
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # what holds once the work is done
    with listening(can_save=any(word.partition("=")[0] == "--checkpoint" for word in arguments)):
        from hpc_tensor.parallel.ending import end

        try:
            buffer_standard_output()
            _run(arguments)
            sys.stdout.flush()  # a closed pipe shows here, and not while Python shuts down
        except (Exception, KeyboardInterrupt) as error:
            end(KeyboardInterrupt() if ctrl_c.pressed else error)
        finally:
            gc.freeze()  # spares the collection at exit


def _run(arguments: list[str]) -> None:
    # Imported only now that signals are caught.
    import logging
    import pkgutil

    import click

    from hpc_tensor import __version__
    from hpc_tensor.cli import commands
    from hpc_tensor.cli.arguments import command
    from hpc_tensor.errors import InputError
    from hpc_tensor.notices import collect_notices
    from hpc_tensor.parallel.group import world

    if world().process > 0:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or each would print --help
    logging.getLogger("hpc_tensor").setLevel(logging.INFO)
    if logging.lastResort:  # this handler follows sys.stderr, which a progress bar redirects
        logging.lastResort.setLevel(logging.INFO)

    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    group = click.Group(
        commands=[command(name) for name in (arguments[:1] if arguments[0] in names else names)],  # imports are slow
        help="Sparse tensor and matrix factorisation for recommendation. Run it alone, or under mpiexec or srun.",
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    click.version_option(__version__, message="%(version)s", help="Print the version.")(group)
    try:
        # Calling `group` would turn Ctrl-C and a closed pipe into exits that the other processes never hear of.
        with group.make_context("hpc-tensor", arguments) as context, collect_notices():
            group.invoke(context)
    except click.exceptions.Exit as leaving:
        if leaving.exit_code:
            sys.exit(leaving.exit_code)
    except click.ClickException as error:
        message = error.format_message()
        raise InputError(f"{message}{'.' * (not message.endswith(('.', '?', '?)')))} See --help.") from None
