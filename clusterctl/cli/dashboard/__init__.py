"""The dashboard, which is `status --watch` on a terminal.

    feed.py ──Refresh──▶ app.py ──▶ screens.py ──▶ rows.py, widgets.py, drawing.py
       └── runs the top screen's source (sources.py)

Only the feed's threads talk to the head, and only Textual's thread touches a widget. So keys are answered however slow
or silent the head is, and the last picture stays while it is away.

A job may have a million tasks, so a list has its length and only the rows in view. That is why it is a `ListPanel` of
our own: Textual's `DataTable` holds every row.
"""
