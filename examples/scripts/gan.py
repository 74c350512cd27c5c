"""A convolutional GAN, with an optimizer for each of its two networks."""

import digits
import torch
from torch import nn
from torch.utils.data import DataLoader

args = digits.arguments(epochs=3, batch_size=64)
torch.manual_seed(args.seed)
train = DataLoader(digits.load(args, "train")[0][:, None] / 127.5 - 1, args.batch_size, shuffle=True)
generator = nn.Sequential(
    *(nn.Linear(64, 128 * 7 * 7), nn.Unflatten(1, (128, 7, 7)), nn.BatchNorm2d(128), nn.ReLU(inplace=True)),
    *(nn.ConvTranspose2d(128, 64, 4, 2, 1, bias=False), nn.BatchNorm2d(64), nn.ReLU(inplace=True)),
    *(nn.ConvTranspose2d(64, 1, 4, 2, 1), nn.Tanh()),
)
critic = nn.Sequential(
    *(nn.Conv2d(1, 64, 4, 2, 1), nn.LeakyReLU(0.2, inplace=True)),
    *(nn.Conv2d(64, 128, 4, 2, 1, bias=False), nn.BatchNorm2d(128), nn.LeakyReLU(0.2, inplace=True)),
    *(nn.Flatten(), nn.Linear(128 * 7 * 7, 1), nn.Sigmoid()),
)
for_generator = torch.optim.Adam(generator.parameters(), lr=2e-4, betas=(0.5, 0.999))
for_critic = torch.optim.Adam(critic.parameters(), lr=2e-4, betas=(0.5, 0.999))
criterion = nn.BCELoss()

for epoch in range(1, args.epochs + 1):
    totals = torch.zeros(2)
    for real in train:
        fake, ones = generator(torch.randn(len(real), 64)), torch.ones(len(real), 1)
        for_critic.zero_grad()
        critic_loss = criterion(critic(real), ones) + criterion(critic(fake.detach()), 1 - ones)
        critic_loss.backward()
        for_critic.step()

        for_generator.zero_grad()
        generator_loss = criterion(critic(fake), ones)
        generator_loss.backward()
        for_generator.step()
        totals += torch.stack([critic_loss, generator_loss]).detach() / len(train)
    print(f"epoch {epoch}  loss {totals[0]:.4f}  generator's {totals[1]:.4f}")
torch.save([generator.state_dict(), critic.state_dict()], "gan.pt")
