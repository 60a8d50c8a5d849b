site_name: dask-torch-data
site_description: Train PyTorch models on arrays and tables that live in a Dask cluster
strict: true
use_directory_urls: false  # so that the site also opens from a folder, with no server

hooks: [docs/hooks.py]
watch: [dask_torch_data, examples]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: /examples/
validation:
  anchors: warn
  absolute_links: warn
  unrecognized_links: warn

theme:
  name: material
  font: false  # the reader's own fonts, so that a page asks no other host for anything
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: black
      accent: deep orange
      toggle: {icon: material/weather-night, name: Switch to dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: black
      accent: deep orange
      toggle: {icon: material/weather-sunny, name: Switch to light mode}
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_section_style: list
            members_order: source
            line_length: 100
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - tutorial.md
  - Data:
      - guides/publish.md
      - Tables: guides/tables.md
      - Text: guides/text.md
      - Images: guides/images.md
      - Sliding windows: guides/windows.md
      - Forecasts: guides/forecasts.md
      - guides/weather.md
      - guides/geotiff.md
      - guides/volumes.md
      - guides/single-cell.md
      - guides/out-of-core.md
      - guides/cache.md
  - Training:
      - guides/loader.md
      - guides/transforms.md
      - guides/sampling.md
      - guides/evaluate.md
      - guides/predictions.md
      - guides/resume.md
      - Lightning, Accelerate, Trainer: guides/frameworks.md
      - Large embedding tables: guides/embedding.md
      - Federated training: guides/federated.md
      - Test with fake data: guides/fake-data.md
  - Clusters:
      - guides/deployment.md
      - guides/launch.md
      - guides/slow-loading.md
      - From Mars or dask-pytorch-ddp: guides/migrating.md
  - Reference:
      - api.md
      - reference/names.md
      - reference/datasets.md
      - reference/sources.md
      - reference/loader.md
      - reference/writer.md
      - reference/integrations.md
      - reference/launch.md
      - reference/training.md
      - reference/embedding.md
      - reference/types.md
      - reference/cli.md
  - Background:
      - performance.md
      - reliability.md
      - architecture.md
