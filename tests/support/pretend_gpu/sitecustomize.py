"""With this folder on PYTHONPATH, a worker takes the GPUs that its node declares and computes on the CPU."""

from orchestrator.training import devices


class PretendGpu(devices.Device):
    name = devices.Gpu.name
    resource = devices.Gpu.resource
    visible = devices.Gpu.visible


devices.DEVICES["gpu"] = PretendGpu()
