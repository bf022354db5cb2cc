project:
  type: website
  output-dir: _docs

format:
  html:
    theme: cosmo
    toc: true
    html-math-method: mathml
    code-overflow: wrap
    grid: { body-width: 1100px }  # Room for 120 columns of code

website:
  title: proteinkappa
  page-navigation: true
  sidebar:
    style: floating
    search: true
    collapse-level: 1
    contents:
      - index.ipynb
      - section: Tutorials
        contents: tutorials/*
      - section: Manual
        contents: [inputs.md, runs.md, evaluation.md, recipes.md, commands.ipynb, formats.md, limits.md, figures.md]
      - section: API
        contents:
          - names.ipynb
          - { section: Base, contents: api/base/* }
          - { section: Options, contents: api/options/* }
          - { section: Decisions, contents: api/decisions/* }
          - { section: Images, contents: api/images/* }
          - { section: Samples, contents: api/samples/* }
          - { section: Datasets, contents: api/datasets/* }
          - { section: Models, contents: api/models/* }
          - { section: Inference, contents: api/inference/* }
          - { section: Evaluation, contents: api/evaluation/* }
          - { section: Loaders, contents: api/loaders/* }
          - { section: Training, contents: api/training/* }
          - { section: Reports, contents: api/reports/* }
          - { section: Runs, contents: api/runs/* }
          - { section: Command line, contents: api/cli/* }
      - contributing.md
      - changelog.md
