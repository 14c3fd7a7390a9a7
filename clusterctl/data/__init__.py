"""What a job's data is, for clients, daemons and runners alike: its values, and the paths that it may use.

Values      values (encoding), valuefile and blobs (on disk), chunks (of a `map`), declarations (`returns`),
            residents (values that stay in their runner)
A project   snapshots (its tree), project and git (what goes ahead), names (the rest), reach (its bounds),
            copy_paths (paths in a copy), watcher (what has changed), datasets
Outputs     outputs (what they name), changes (what was written), declared (where they may land)
`--cache`   touches (what a task did), sightings (how each path was)
"""
