# Runs what the proxy lacks, and then the 111M model once, with the proxy's best settings.
extends: ../experiments/gpt_111m.yaml
needs: {proxy: gpt_111m_proxy.yaml}
model:
  parametrization: mup
  base_width: ${best:proxy,model.base_width}
  init_std: ${best:proxy,model.init_std}
  input_multiplier: ${best:proxy,model.input_multiplier}
  output_multiplier: ${best:proxy,model.output_multiplier}
optimizer.lr: ${best:proxy,optimizer.lr}
resources: {accelerator: gpu}
