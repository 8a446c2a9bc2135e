# The example recipes beside cross-entropy. Give your images with --set collection=photos/.
collection: photos/
split: {test: 10, val: 4}
seeds: [0, 1]
dataset: {shape: exponential, classes: 10, top_images: 30, ratio: 10}
model: {name: resnet18.a1_in1k, image_size: 96}

variants:
  cross_entropy: {}
  sam: {training.recipe: {use: "sam.py:Sam"}}
  contrastive: {training.recipe: {use: "contrastive.py:Contrastive", args: {width: 512}}}
  distilled: {training.recipe: {use: "distillation.py:Distillation", args: {teacher: {experiment: teacher}}}}

experiments:
  teacher:
    method: probe
    model: {name: facebook/dinov2-small, image_size: 112}
  methods:
    grid: {variant: [cross_entropy, sam, contrastive, distilled]}
