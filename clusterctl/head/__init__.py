"""The head is the daemon that owns the state folder, runs the core, and talks to every node and client.

The turn       head (start here), sessions, dispatch, node_rpc, durable
The machine    main, server, host; the simulation has stand-ins for these
Nodes          nodes, supervisor, launching
Jobs           jobs, status, activity, endings, upkeep, secrets, variables, store (large values)
Files out      projects, homes, copies, datasets, environments, blocks, relays, submitters
Files home     outputs, staged, deliveries, succession
Features       cache, leases, nested and confinement, terminals and ports
Old folders    migration
"""
