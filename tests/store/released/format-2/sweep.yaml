recipe: function
function: train.py:main
space: {params.x: [2, 1, 5, 0, 9]}
objective: {minimize: loss}
scheduler: asha
limits: {concurrency: 1}
store: store
tracking: false
