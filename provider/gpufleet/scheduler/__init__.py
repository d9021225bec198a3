"""Places waiting jobs on hosts and decides what to buy for them. See docs/scheduling.md.

`solve` takes these steps:

1. Reduce. `node_classes` and `job_classes` classify the hosts, offers and jobs, and `reduction` counts the
   interchangeable ones in groups.
2. Pack. `best_fit` makes a first `packing` within the purchase `limits`. Unless `bounds` proves it optimal,
   `search` improves it one goal at a time with the integer program in `milp`. That knows only like blocks, so
   for flexible hosts and those with different GPUs it solves `projections`, whose drafts best fit follows.
3. Expand. `expansion` turns the counts back into `named_nodes` and placements, `purchases` lists the offers
   for each new node, and `reasons` says why the other jobs wait.

The rules that these steps share are in `matching`, `gpu_names`, `requests`, `room`, `blocks`, `topology` and
`volumes`.
"""
