site_name: torchpipes
site_dir: build/site
use_directory_urls: false  # so that the site also opens from disk
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: readthedocs

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Getting started: index.md
  - mlr3torch.md
  - Building:
      - graphs.md
      - shapes.md
      - custom_ops.md
  - Training:
      - data.md
      - lazy_tensors.md
      - vision.md
      - learners.md
      - training.md
      - evaluation.md
      - importance.md
  - Shipping:
      - export.md
      - saving.md
      - sklearn.md
  - Look-up:
      - reference.md
      - performance.md
      - architecture.md
