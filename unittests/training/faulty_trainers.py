"""Trainers in which rank 1 has a bad day at step 2."""

import os
import signal
import time

from paddle_embodied import register_trainer
from paddle_embodied.training import Trainer


@register_trainer("faulty")
class Faulty(Trainer):
    def train_step(self, batches):
        fault = os.environ["FAULT"]
        if self.world.rank == 1 and self.step == 1:
            if fault == "raise":
                raise ZeroDivisionError("only on rank 1")
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(float(fault))
        return super().train_step(batches)
