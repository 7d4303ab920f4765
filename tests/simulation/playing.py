"""Playing a stretch of seeds, in whichever process is given it."""

import gc
import time

from tests.simulation.scenario import Scenario, Violation


def play(seeds, only, trace):
    """Gives what to print, how many of them failed, and the processor time that they took."""
    began, lines, failed = time.process_time(), [], 0
    gc.collect()  # the collector is off while a seed plays, so it never gets to the older generations
    for seed in seeds:
        scenario, report = Scenario(seed, only), []
        try:
            scenario.play()
        except Violation as violation:
            failed, report = failed + 1, [str(violation)]
        except BaseException as error:
            error.add_note(f"in seed {seed}")
            raise
        lines += [scenario.story(), *report] if trace else report
    return lines, failed, time.process_time() - began
