"""The "groupcomm" backend of `torch.distributed`: its process group, collectives and store."""
