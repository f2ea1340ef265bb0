site_name: jaxbuf
site_description: A replay buffer for reinforcement learning in JAX that can outgrow the device
use_directory_urls: false  # So the site also works from a folder, with no server.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: |
  /examples/
extra_css:
  - site.css
hooks:
  - docs/site_hooks.py

theme:
  name: material
  font: false  # The pages load nothing from another host.
  features:
    - content.code.copy
    - navigation.footer
    - navigation.tabs
    - navigation.sections
    - navigation.top
    - search.highlight
  palette:
    primary: indigo

markdown_extensions:
  - tables
  - toc:
      permalink: true
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 2
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How-to:
      - Set up:
          - how-to/algorithms.md
          - how-to/environments.md
          - how-to/compiled-loop.md
          - how-to/python-loop.md
          - how-to/actors.md
          - how-to/ray.md
      - Sample:
          - how-to/n-step-returns.md
          - how-to/sequences.md
          - how-to/frame-stacks.md
          - how-to/priorities.md
          - how-to/epochs-and-queues.md
          - how-to/action-chunks.md
          - how-to/goals.md
          - how-to/recipes.md
      - Store:
          - how-to/size-a-buffer.md
          - how-to/offload.md
          - how-to/checkpoints.md
          - how-to/resume.md
          - how-to/inspect.md
          - how-to/datasets.md
          - how-to/robot-data.md
          - how-to/lerobot.md
      - Scale:
          - how-to/accelerators.md
          - how-to/sharding.md
          - how-to/many-seeds.md
      - Switch to jaxbuf:
          - how-to/from-numpy.md
          - how-to/from-flashbax.md
          - how-to/from-torchrl.md
          - how-to/from-dreamerv3.md
          - how-to/from-rllib.md
  - Explanation:
      - explanation/concepts.md
      - explanation/masks.md
      - explanation/state.md
      - explanation/storage.md
      - explanation/sharding.md
  - Reference:
      - API:
          - reference/api/buffer.md
          - reference/api/results.md
          - reference/api/views.md
          - reference/api/samplers.md
          - reference/api/storages.md
          - reference/api/checkpoints.md
          - reference/api/replay-buffer.md
          - reference/api/writers.md
          - reference/api/datasets.md
          - reference/api/flashbax.md
      - Exact rules:
          - reference/inputs.md
          - reference/views.md
          - reference/samplers.md
          - reference/storage.md
          - reference/checkpoints.md
          - reference/replay-buffer.md
          - reference/writers.md
          - reference/datasets.md
          - reference/flashbax.md
          - reference/format.md
      - Problems and limits:
          - reference/errors.md
          - reference/faults.md
          - reference/limits.md
          - reference/platforms.md
          - reference/accelerators.md
  - Benchmarks: benchmarks.md
  - Upgrading: upgrading.md
  - Maintainers:
      - maintainers/development.md
      - maintainers/architecture.md
      - maintainers/offloading.md
      - maintainers/sizing.md
      - maintainers/ray.md
