"""A job's inputs and templates: from tables, grids and items to each task's arguments or command, with no cluster.

request.py ──▶ plan.py ──▶ each task's invocation
                 ├── inputs.py     rows, from eachfiles.py and tables.py, or one at a time from streams.py
                 ├── binding.py    a function's arguments, by way of converters.py
                 └── templates.py  a command, outputs and variables, by way of placeholders.py and scripts.py
"""
