site_name: tkg-jax
site_description: Forecasting and completion on temporal knowledge graphs, in JAX
theme:
  name: readthedocs
extra_javascript:
  - assets/diagrams.mjs

# The README's table lists the same pages, in the same groups.
nav:
  - Home: index.md
  - Tutorials:
      - From your events to a forecast: tutorial.md
      - From a benchmark to a loop of your own: own-loop.md
      - From an idea to a table: study.md
  - How-to guides:
      - Using a run: predict.md
      - What will happen next: forecast.md
      - The track record: backtest.md
      - Starting from weights: weights.md
      - Ensembles and your own scorer: ensembles.md
      - Features: features.md
      - Seeds and grids: many-runs.md
      - Searching and comparing: tuning.md
      - From Python: python.md
      - Your own forecaster: own-forecaster.md
      - Your own model: own-model.md
      - Changing CyGNet: own-cygnet.md
      - Your own generator: own-generator.md
      - Changing Tally: own-tally.md
      - Plug-ins: plugins.md
      - Scaling: scaling.md
      - TGB and DyGLib: tgb.md
      - Experiments: experiments.md
  - Explanation:
      - Concepts: concepts.md
      - CyGNet: cygnet.md
      - Tally: tally.md
      - Echo and Recurrency: echo.md
      - Sequence models: sequence-models.md
      - Adversarial training: wgan.md
      - The source: layout.md
  - Results:
      - Overview and method: results.md
      - Forecasting: results/forecasting.md
      - Completion: results/completion.md
      - Streams of events: results/streams.md
      - Tally's evidence and pretraining: results/tally.md
      - Forecasts of events: results/events.md
      - CyGNet's paper: results/cygnet.md
      - Adversarial training: results/adversarial.md
  - Reference:
      - Tables: tables.md
      - Data: data.md
      - Training and runs: runs.md
      - Completion: completion.md
      - Evaluation: evaluation.md
      - Performance: performance.md
      - Papers: papers.md
      - Python API: api.md

# Under --strict, a warning fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc:
      permalink: true
  - pymdownx.highlight:
      use_pygments: false # The theme highlights code itself.
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_div_format

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            filters: public
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
