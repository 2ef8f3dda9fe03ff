"""`groupcomm selftest`, which checks `Training` on this machine. Only its tasks import torch."""
