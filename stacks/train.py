"""The job of Pulumi.cluster.yaml: fits a line on all GPUs, and saves it on each node's volume."""

import os

import torch
from torch import distributed

gpu = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(gpu)
distributed.init_process_group("nccl")

model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 1).cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(100):
    inputs = torch.randn(256, 64, device="cuda")
    loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

if gpu == 0:
    torch.save(model.module.state_dict(), "/checkpoints/model.pt")
    print(f"loss {loss.item():.6f} on {distributed.get_world_size()} GPUs")
distributed.destroy_process_group()
