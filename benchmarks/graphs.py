"""What describing a network as a graph costs, beside plain PyTorch."""

import resource
import subprocess
import sys

import torch
from timing import medians, print_table

from torchpipes import nn

WIDTH = 16


def graph_network(n_ops):
    graph = nn("linear", out_features=WIDTH)
    for number in range(1, n_ops):
        graph = graph >> (nn("relu") if number % 2 else nn("linear", out_features=WIDTH))
    graph.shapes_out([(None, WIDTH)])
    return graph.to_module([(None, WIDTH)])


def sequential(n_ops):
    return torch.nn.Sequential(*(torch.nn.ReLU() if n % 2 else torch.nn.Linear(WIDTH, WIDTH) for n in range(n_ops)))


def python(code):
    return lambda: subprocess.run([sys.executable, "-c", code], check=True)


def forward_passes(network, count):
    batch = torch.randn(32, WIDTH)
    return lambda: [network(batch).shape for _ in range(count)]


def comparison(what, ours, other, repeats, limit):
    seconds = medians({"ours": ours, "other": other}, repeats)
    shown = [f"{1000 * seconds[name]:.0f} ms" for name in seconds]
    return [what, *shown, f"{seconds['ours'] / seconds['other']:.2f}", limit]


def main():
    graph_network(2)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    giant = nn("block", nn("linear", out_features=10_000) >> nn("relu"), n_blocks=100)
    giant.shapes_out([(None, 10_000)])
    growth = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    n_params = giant.summary([(None, 10_000)]).n_params
    print(f"Shapes for {n_params:,} parameters raised the peak memory by {growth:.1f} MB.\n")

    first_module = "import torchpipes as tp; tp.nn('linear', out_features=2).shapes_out([(None, 4)])"
    rows = [
        (
            "Chain, infer and build 1,000 ops / `Sequential`",
            lambda: graph_network(1000),
            lambda: sequential(1000),
            9,
            15,
        ),
        ("10,000 ops / 1,000 ops", lambda: graph_network(10_000), lambda: graph_network(1000), 5, 15),
        *(
            (
                f"{20_000 // n:,} forward passes of {n:,} ops / `Sequential`",
                forward_passes(graph_network(n), 20_000 // n),
                forward_passes(sequential(n), 20_000 // n),
                9,
                1.3,
            )
            for n in (4, 1000)
        ),
        ("`import torchpipes` / `import torch`", python("import torchpipes"), python("import torch"), 3, 1.3),
        ("Import and first shape / `import torch`", python(first_module), python("import torch"), 3, ""),
    ]
    print_table(["Ours / other", "Ours", "Other", "Ratio", "Limit"], [comparison(*row) for row in rows])


if __name__ == "__main__":
    main()
