"""Optimized layers equal torch's, and training steps meet the requirements of GPU execution."""

import pytest
import torch
from support.tasks import PREDICTOR_NAMES, build_task_and_batch

from vpeg_dist.config.networks import FeatureSettings
from vpeg_dist.families.video.predictors.base import PredictorInput
from vpeg_dist.families.video.tasks.disentangling import DisentanglingTask
from vpeg_dist.nn.noise import NoiseStream
from vpeg_dist.nn.recurrent import LstmStack
from vpeg_dist.nn.strided import DownsampleConv, UpsampleConv
from vpeg_dist.training.task import StepContext


def test_lstm_outputs_and_deferred_gradients_match_torch():
    torch.manual_seed(0)
    stack = LstmStack(3, 1)
    reference = torch.nn.LSTM(3, 3)
    inputs = torch.randn(4, 2, 3)
    [layer] = stack.layers
    gate_order = [*range(6), 9, 10, 11, 6, 7, 8]  # torch stores the output gate last.
    input_weight, hidden_weight = layer.weight.data[gate_order].chunk(2, dim=1)
    reference.weight_ih_l0.data = input_weight
    reference.weight_hh_l0.data = hidden_weight
    reference.bias_ih_l0.data = layer.bias.data[gate_order]
    reference.bias_hh_l0.data = torch.zeros(12)

    lstm = stack.begin_pass()
    hidden = torch.zeros(2, 3)
    cell = torch.zeros(2, 3)
    step_outputs = []
    for step_inputs in inputs:
        [(hidden, cell)] = lstm.run_step(step_inputs, [(hidden, cell)])
        step_outputs.append(hidden)
    outputs = torch.stack(step_outputs)
    expected_outputs, _ = reference(inputs)
    torch.testing.assert_close(outputs, expected_outputs)

    (outputs.square().sum() + expected_outputs.square().sum()).backward()
    expected_gradient = torch.cat([reference.weight_ih_l0.grad, reference.weight_hh_l0.grad], dim=1)
    torch.testing.assert_close(layer.weight.grad[gate_order], expected_gradient)


def compute_output_and_gradients(layer_class, layer, inputs):
    """Return the output of `layer_class.forward`, and its gradients for `inputs` and `layer`."""
    output = layer_class.forward(layer, inputs)
    return [output, *torch.autograd.grad(output.sin().sum(), [inputs, *layer.parameters()])]


@pytest.mark.parametrize("layer", [DownsampleConv(3, 5), UpsampleConv(3, 5, bias=True)])
def test_strided_convolution_outputs_and_gradients_match_torch(layer):
    torch.manual_seed(0)
    layer.double()
    inputs = torch.randn(2, 3, 6, 4, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(
        compute_output_and_gradients(type(layer), layer, inputs),
        compute_output_and_gradients(type(layer).__base__, layer, inputs),
    )


@pytest.mark.parametrize("predictor_name", PREDICTOR_NAMES)
def test_losses_need_no_device_synchronization(predictor_name):
    """Fake tensors have no values, so any operation that would synchronize with a GPU raises."""
    task, batch = build_task_and_batch(predictor_name)
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True) as fake_mode:
        batch = {name: fake_mode.from_tensor(value) for name, value in batch.items()}
        step = fake_mode.from_tensor(torch.tensor(0))
        losses = task(batch, StepContext(step, step / 2, NoiseStream(0, torch.arange(2))))
    loss_shapes = {name: losses[name].shape for name in task.loss_weights}
    assert loss_shapes == dict.fromkeys(task.loss_weights, (2,))


@pytest.mark.parametrize("predictor_name", PREDICTOR_NAMES)
def test_predictor_compiles_to_one_graph(predictor_name):
    task, batch = build_task_and_batch(predictor_name)
    inputs = PredictorInput(
        past=batch["window"][:, :2],
        label=batch["label"],
        examples=batch["examples"],
        distances=batch["distances"],
    )
    [predictor] = task.get_compile_targets()
    compiled = torch.compile(predictor, backend="eager", fullgraph=True)
    with torch.no_grad():
        expected = predictor(inputs, 4, NoiseStream(0, torch.arange(2)))
        actual = compiled(inputs, 4, NoiseStream(0, torch.arange(2)))
    torch.testing.assert_close(actual.displacements, expected.displacements)


@pytest.mark.parametrize("decoder", ["warp", "translator", "vgg"])
def test_disentangler_compiles_to_one_graph(decoder):
    settings = FeatureSettings(kind="learnt", points=2, decoder=decoder, width=4)
    [disentangler] = DisentanglingTask([16, 16, 3], settings).get_compile_targets()
    pair = torch.rand(2, 2, 3, 16, 16)
    compiled = torch.compile(disentangler, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(pair), disentangler(pair))
