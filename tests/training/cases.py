"""Each built-in scheduler, beside torch's own for 6 epochs of 3 steps."""

from torch.optim import lr_scheduler as torch_lr

# key: torch's class, the values given to both, and those that the callback works out
SCHEDULES = {
    "lr_step": (torch_lr.StepLR, {"step_size": 2, "gamma": 0.5}, {}),
    "lr_multi_step": (torch_lr.MultiStepLR, {"milestones": [1, 4]}, {}),
    "lr_exponential": (torch_lr.ExponentialLR, {"gamma": 0.8}, {}),
    "lr_constant": (torch_lr.ConstantLR, {"total_iters": 4}, {}),
    "lr_linear": (torch_lr.LinearLR, {}, {"total_iters": 6}),
    "lr_polynomial": (torch_lr.PolynomialLR, {"power": 2}, {"total_iters": 6}),
    "lr_cosine_annealing": (torch_lr.CosineAnnealingLR, {"eta_min": 0.001}, {"T_max": 6}),
    "lr_cosine_warm_restarts": (torch_lr.CosineAnnealingWarmRestarts, {"T_0": 2, "T_mult": 2}, {}),
    "lr_lambda": (torch_lr.LambdaLR, {"lr_lambda": lambda epoch: 1 / (1 + epoch)}, {}),
    "lr_multiplicative": (torch_lr.MultiplicativeLR, {"lr_lambda": lambda epoch: 0.9**epoch}, {}),
    "lr_one_cycle": (torch_lr.OneCycleLR, {"max_lr": 0.3}, {"total_steps": 18}),
    "lr_cyclic": (torch_lr.CyclicLR, {"base_lr": 0.01, "max_lr": 0.2, "step_size_up": 4}, {}),
    "lr_reduce_on_plateau": (torch_lr.ReduceLROnPlateau, {"patience": 1, "threshold": 0.5}, {}),
}
BY_STEP = ("lr_one_cycle", "lr_cyclic")
