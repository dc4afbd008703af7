# Runs what the ladder lacks, and then one larger model, at the rate that the ladder's law gives for it.
extends: ladder.yaml
needs: {ladder: ladder.yaml}
model.width: 128
train.duration: 1000 steps
optimizer.lr: ${fit:ladder,optimizer.lr}
